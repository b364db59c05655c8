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

/// A lab that starts when its first case asks for it.
pub struct SharedLab {
    builder: Builder,
    lab: OnceLock<Result<Lab>>,
}

impl SharedLab {
    pub fn new(builder: Builder) -> Self {
        Self { builder, lab: OnceLock::new() }
    }

    /// Only the first caller's `prepare` runs.
    pub fn get(&self, prepare: impl AsyncFnOnce(&Lab) -> Result<()>) -> Result<&Lab> {
        let start = async {
            let lab = self.builder.clone().start().await?;
            prepare(&lab).await.map(|()| lab)
        };
        let lab = self.lab.get_or_init(|| block_on(start));
        lab.as_ref().map_err(|error| anyhow!("the lab did not start: {error:#}"))
    }
}
