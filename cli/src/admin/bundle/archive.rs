//! The archive. Nothing gets into it but through the redactor.

use std::{
    collections::BTreeMap,
    fs::{File, OpenOptions},
    path::Path,
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use jiff::Timestamp;
use serde::Serialize;

use super::redact::Redactor;

const FOLDER: &str = "mooring-bundle";

pub(super) struct Archive {
    tar: tar::Builder<GzEncoder<File>>,
    redactor: Redactor,
    time: Timestamp,
    /// Why each file that could not be read is not there. A broken cluster is what a bundle is for.
    missing: BTreeMap<String, String>,
}

impl Archive {
    pub(super) fn create(path: &Path, redactor: Redactor, time: Timestamp) -> Result<Self> {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(path);
        let file = file.with_context(|| {
            format!("cannot create {}; name a new file in a folder that you may write to", path.display())
        })?;
        let tar = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        Ok(Self { tar, redactor, time, missing: BTreeMap::new() })
    }

    pub(super) fn add_json(&mut self, name: &str, data: Result<impl Serialize>) -> Result<()> {
        let text = data.and_then(|data| {
            let mut value = serde_json::to_value(data)?;
            self.redactor.json(&mut value);
            Ok(serde_json::to_string_pretty(&value)? + "\n")
        });
        self.add(name, text)
    }

    pub(super) fn add_log(&mut self, name: &str, log: Result<String>) -> Result<()> {
        self.add(name, log.map(|log| self.redactor.text(&log)))
    }

    /// Gives what is missing.
    pub(super) fn finish(mut self) -> Result<BTreeMap<String, String>> {
        let missing = std::mem::take(&mut self.missing);
        self.add_json("missing.json", Ok(&missing))?;
        self.tar.into_inner()?.finish()?;
        Ok(missing)
    }

    fn add(&mut self, name: &str, redacted: Result<String>) -> Result<()> {
        let text = match redacted {
            Ok(text) => text,
            Err(error) => {
                self.missing.insert(name.into(), format!("{error:#}"));
                return Ok(());
            }
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(self.time.as_second().try_into().unwrap_or_default());
        let added = self.tar.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes());
        added.with_context(|| format!("cannot add {name} to the archive"))
    }
}
