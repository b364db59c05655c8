//! A program that runs on one of the hosts.

use std::process::Child;

/// A running program, killed when dropped.
pub struct Process(pub Child);

impl From<Child> for Process {
    fn from(child: Child) -> Self {
        Self(child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either fails only if the process is gone already.
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
