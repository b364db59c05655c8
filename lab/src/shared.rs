//! One lab for many cases, which a test harness runs on threads of its own.

use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, anyhow};
use tokio::runtime::Runtime;

use crate::{Builder, Lab};

/// Runs `work` on the one runtime that all shared labs and their cases use.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a runtime starts"));
    RUNTIME.block_on(work)
}

/// `cargo xtask test-ovn` sets this variable.
pub const ALL_OF_OVN: &str = "MOORING_TEST_OVN";

/// Whether a suite is to run all its cases for real OVN and no others. Otherwise it runs a few.
pub fn wants_all_of_ovn() -> bool {
    std::env::var_os(ALL_OF_OVN).is_some()
}

/// `cargo xtask test --all` sets this variable.
pub const ALL_VARIANTS: &str = "MOORING_TEST_ALL";

/// Whether a suite is to repeat its slow cases on every datapath and pod network.
pub fn wants_all_variants() -> bool {
    std::env::var_os(ALL_VARIANTS).is_some()
}

/// A lab that starts when its first case asks for it.
pub struct SharedLab {
    builder: Builder,
    lab: OnceLock<Result<Lab>>,
}

impl SharedLab {
    pub fn new(builder: Builder) -> Self {
        Self { builder, lab: OnceLock::new() }
    }

    /// Only the first call runs its `prepare`.
    pub fn get(&self, prepare: impl AsyncFnOnce(&Lab) -> Result<()>) -> Result<&Lab> {
        let start = async {
            let lab = self.builder.clone().start().await?;
            prepare(&lab).await.map(|()| lab)
        };
        let lab = self.lab.get_or_init(|| block_on(start));
        lab.as_ref().map_err(|error| anyhow!("the lab did not start: {error:#}"))
    }
}
