//! How soon the plugin's web page is usable in the large cluster. `cli/web/tests/measure.js` holds the stopwatch.

use anyhow::{Result, ensure};
use lab::{Lab, network::addresses::BULK, paths};

use super::{
    NODES, Variants, note,
    population::{Population, vm_id},
};
use crate::{Measurement, NEEDS_BROWSER, Outcome, Score};

/// The number of a VM, and of an address, far from the first rows.
const LATE: u32 = 9876;

pub(crate) async fn run(rounds: usize) -> Result<Vec<Outcome>> {
    let lab = Lab::builder().without_cni_daemon().start().await?;
    // Only the copied Nodes get their ten addresses.
    Population::copy_into(&lab, NODES + lab.nodes().len() as u32).await?;

    let host = lab.host("admin")?;
    let mut variants = Variants::new();
    for _ in 0..rounds {
        let mut node = host.command(paths::nodejs().join("bin/node"));
        node.arg(paths::web().join("tests/measure.js"))
            .arg(BULK.host(LATE).v4.to_string())
            .arg(vm_id(LATE).1);
        let output = host.output(&mut node)?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        for (variant, milliseconds) in serde_json::from_slice::<Vec<(String, f64)>>(&output.stdout)? {
            note(&mut variants, variant, milliseconds);
        }
    }
    let measurements =
        variants.into_iter().map(|(variant, ours)| Measurement { variant, ours, ..Measurement::default() });
    Ok(vec![Outcome {
        name: NEEDS_BROWSER,
        unit: "ms",
        score: Score::Cost,
        measurements: measurements.collect(),
    }])
}
