//! What one agent leaves for the next. Like the kernel state that it describes, it lasts until a reboot.
//!
//! It is only a cache: a file that cannot be read counts as absent, and one that cannot be written is kept in memory.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    mem,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tracing::warn;

const DIRECTORY: &str = "/run/mooring";

/// The contents of the files that could not be written, by name.
static UNWRITTEN: Mutex<BTreeMap<&str, Vec<u8>>> = Mutex::new(BTreeMap::new());
/// Only the process that has the lock writes.
static HAS_LOCK: AtomicBool = AtomicBool::new(false);

/// Keeps other agents, and `cleanup`, off this node until it is dropped.
pub(crate) fn lock() -> Result<File> {
    fs::create_dir_all(DIRECTORY).with_context(|| format!("cannot create {DIRECTORY}"))?;
    let directory = File::open(DIRECTORY)?;
    directory.try_lock().context("another mooring-agent is running on this node; stop it first")?;
    HAS_LOCK.store(true, Ordering::Relaxed);
    Ok(directory)
}

pub(crate) fn load<T: DeserializeOwned>(name: &str) -> Option<T> {
    load_all(name).pop()
}

/// The value that was saved, and those appended since. One that a kill cut short was never acted on.
pub(crate) fn load_all<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let read = || match UNWRITTEN.lock().get(name).cloned().map_or_else(|| fs::read(path(name)), Ok) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(Vec::new()),
        bytes => Ok(serde_json::Deserializer::from_slice(&bytes?)
            .into_iter()
            .take_while(|value| !value.as_ref().is_err_and(serde_json::Error::is_eof))
            .collect::<Result<_, _>>()?),
    };
    read()
        .inspect_err(|error| warn!("going on without {}: {error}", path(name).display()))
        .unwrap_or_default()
}

/// If this fails, the caller must [`save`] the whole anew.
pub(crate) fn append(name: &str, value: &impl Serialize) -> io::Result<()> {
    File::options().append(true).open(path(name))?.write_all(&encode(value))
}

pub(crate) fn save(name: &'static str, value: &impl Serialize) {
    if HAS_LOCK.load(Ordering::Relaxed) {
        // `flush` reports a failure.
        let bytes = encode(value);
        _ = write(&mut UNWRITTEN.lock(), name, bytes);
    }
}

/// Tries again to write what could not be, and says why if that still fails.
pub(crate) fn flush() -> Result<()> {
    // Held throughout, or a file that another thread saves meanwhile would get its old content back.
    let mut unwritten = UNWRITTEN.lock();
    let files = mem::take(&mut *unwritten);
    let outcomes: Vec<_> =
        files.into_iter().map(|(name, bytes)| write(&mut unwritten, name, bytes)).collect();
    outcomes.into_iter().collect::<io::Result<()>>().with_context(|| format!("cannot write to {DIRECTORY}"))
}

pub(crate) fn clear() -> Result<()> {
    fs::read_dir(DIRECTORY)?
        .try_for_each(|entry| fs::remove_file(entry?.path()))
        .context("cannot empty /run/mooring")
}

/// Replaces the file in one step, so that a kill never leaves half of it.
fn write(unwritten: &mut BTreeMap<&str, Vec<u8>>, name: &'static str, bytes: Vec<u8>) -> io::Result<()> {
    let (file, draft) = (path(name), path("draft"));
    unwritten.remove(name);
    fs::write(&draft, &bytes).and_then(|()| fs::rename(&draft, &file)).inspect_err(|_| {
        // The next agent would take the old content for the latest, and bring back withdrawn addresses.
        _ = [file, draft].map(fs::remove_file);
        unwritten.insert(name, bytes);
    })
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the saved types have only text as keys")
}

fn path(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(name).with_extension("json")
}
