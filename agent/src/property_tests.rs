//! The settings of every property test, under which each run tries the same cases.

use proptest::{prelude::ProptestConfig, test_runner::RngSeed};

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}
