//! The figures that a benchmark's worst variant is to reach.

use super::Outcome;

enum Target {
    /// In the outcome's unit.
    Under(f64),
    /// At most this many percent above the baseline.
    Within(f64),
    /// At least this many times cheaper than the baseline.
    Times(f64),
}

const TARGETS: &[(&str, Target)] = &[
    ("packet-whole-ip", Target::Times(3.0)),
    ("packet-routed", Target::Times(1.0)),
    ("packet-many-flows", Target::Times(3.0)),
    ("packet-new-flows", Target::Times(3.0)),
    ("packet-stateful", Target::Times(2.0)),
    ("packet-bystander", Target::Times(1.0)),
    ("packet-nftables", Target::Times(1.0)),
    ("migration-gap", Target::Under(20.0)),
    ("failover", Target::Under(2000.0)),
    ("rate-limit", Target::Under(10.0)),
    ("program-4000", Target::Under(500.0)),
    ("program-4000-one-more", Target::Within(20.0)),
    ("agent-churn", Target::Under(5.0)),
    ("scale", Target::Under(400.0)),
];

impl Outcome {
    /// A sentence on whether it meets its target, if it has one.
    pub fn verdict(&self) -> Option<String> {
        let (_, target) = TARGETS.iter().find(|(name, _)| *name == self.name)?;
        let worst = self.json();
        let ours = worst["ours"].as_f64()?;
        let (wanted, is_met) = match *target {
            Target::Under(limit) => (format!("under {limit} {}", self.unit), ours < limit),
            Target::Times(ratio) => (format!("a ratio of {ratio}"), worst["ratio"].as_f64()? >= ratio),
            Target::Within(percent) => {
                let limit = worst["baseline"].as_f64()? * (1.0 + percent / 100.0);
                (format!("within {percent}% of the baseline"), ours <= limit)
            }
        };
        Some(format!("The target, {wanted}, is {}.", if is_met { "met" } else { "missed" }))
    }
}

#[cfg(test)]
mod tests {
    use crate::{Measurement, Outcome, Score, Series};

    fn is_met(name: &'static str, variants: &[(f64, Option<f64>)]) -> Option<bool> {
        let measurements = variants.iter().map(|&(ours, baseline)| Measurement {
            ours: vec![ours],
            baselines: baseline.iter().map(|&it| Series { name: "other", samples: vec![it] }).collect(),
            ..Measurement::default()
        });
        let outcome = Outcome { name, unit: "ms", score: Score::Cost, measurements: measurements.collect() };
        outcome.verdict().map(|verdict| verdict.ends_with("is met."))
    }

    #[test]
    fn every_variant_must_meet_the_target() {
        assert_eq!(is_met("program-4000", &[(300.0, None), (499.0, None)]), Some(true));
        assert_eq!(is_met("program-4000", &[(300.0, None), (500.0, None)]), Some(false));
        assert_eq!(is_met("program-4000-one-more", &[(11.9, Some(10.0))]), Some(true));
        assert_eq!(is_met("program-4000-one-more", &[(50.0, Some(50.0)), (12.1, Some(10.0))]), Some(false));
        assert_eq!(is_met("packet-whole-ip", &[(10.0, Some(30.0))]), Some(true));
        assert_eq!(is_met("packet-whole-ip", &[(10.0, Some(90.0)), (10.0, Some(29.0))]), Some(false));
        assert_eq!(is_met("tcp-crr", &[(1.0, None)]), None);
    }
}
