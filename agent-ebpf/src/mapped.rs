//! The programs' arrays, mapped into this process.

use std::{io, marker::PhantomData, ops::Deref, os::fd::AsFd, path::Path};

use aya::maps::MapData;
use memmap2::{MmapOptions, MmapRaw};

use crate::{Arrays, Bucket, Cursor, Globals, Header, Record, Seconds, Share, Slot, Table, WAYS};

struct Array<T>(MmapRaw, PhantomData<T>);

impl<T> Array<T> {
    /// `T` must be made only of [`crate::Shared`] values and padding.
    fn open(pins: &Path, table: Table) -> io::Result<Self> {
        let map = MapData::from_pin(pins.join(<&str>::from(table))).map_err(io::Error::other)?;
        let info = map.info().map_err(io::Error::other)?;
        if info.value_size() as usize != size_of::<T>() {
            return Err(io::Error::other("an eBPF array has another layout"));
        }
        let len = info.max_entries() as usize * size_of::<T>();
        Ok(Self(MmapOptions::new().len(len).map_raw(&map.fd().as_fd())?, PhantomData))
    }

    fn values(&self) -> &[T] {
        // SAFETY: the mapping is aligned to a page and lives as long as `self`, any bytes are
        // a `T`, and a `T` expects others to write to it.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<T>()) }
    }
}

pub struct MappedGlobals(Array<Globals>);

impl MappedGlobals {
    /// Maps the one array that is pinned in this directory.
    pub fn open(pins: &Path) -> io::Result<Self> {
        Array::open(pins, Table::Globals).map(Self)
    }
}

impl Deref for MappedGlobals {
    type Target = Globals;

    fn deref(&self) -> &Globals {
        &self.0.values()[0]
    }
}

pub struct Mapped {
    pub globals: MappedGlobals,
    buckets: Array<Bucket>,
    records: Array<Record>,
    shares: Array<Share>,
}

impl Mapped {
    /// Maps the arrays that are pinned in this directory.
    pub fn open(pins: &Path) -> io::Result<Self> {
        Ok(Self {
            globals: MappedGlobals::open(pins)?,
            buckets: Array::open(pins, Table::Buckets)?,
            records: Array::open(pins, Table::Records)?,
            shares: Array::open(pins, Table::Shares)?,
        })
    }

    /// Makes a new table usable, and leaves one that is in use as it is.
    pub fn set_up(&self, secret: [u32; 8]) {
        let globals = &self.globals;
        if globals.buckets.get() == 0 {
            globals.secret.iter().zip(secret).for_each(|(word, value)| word.set(value));
            globals.buckets.set(self.buckets.values().len() as u32);
        }
    }

    /// Call this after changing a binding or a backend.
    pub fn invalidate_caches(&self) {
        self.globals.generation.set(self.globals.generation.get().wrapping_add(1));
    }

    /// What the fair shares add up to.
    pub fn max_flows(&self) -> u32 {
        self.records.values().len() as u32 / 2
    }

    pub fn shares(&self) -> impl Iterator<Item = (Slot, &Share)> {
        self.shares.values().iter().enumerate().map(|(index, share)| (Slot(index as u16), share))
    }

    /// Every flow and alias whose header `is_wanted`. Only their records are read.
    pub fn walk(&self, now: Seconds, is_wanted: impl Fn(Header) -> bool) -> impl Iterator<Item = Cursor> {
        let headers = self.buckets.values().as_flattened().iter().map(|header| Header(header.get()));
        let wanted =
            (0..).zip(headers).filter(move |&(_, header)| header != Header::FREE && is_wanted(header));
        wanted.filter_map(move |(way, _)| Cursor::at(self, way, now))
    }
}

impl Arrays for Mapped {
    fn globals(&self) -> Option<&Globals> {
        Some(&self.globals)
    }

    fn bucket(&self, index: u32) -> Option<&Bucket> {
        self.buckets.values().get(index as usize)
    }

    fn record(&self, way: u32) -> Option<&Record> {
        self.records.values().get(way as usize)
    }

    fn share(&self, slot: Slot) -> Option<&Share> {
        self.shares.values().get(usize::from(slot.0))
    }
}

impl Table {
    /// The sizes that a loader must give the flow table's arrays.
    pub fn sizes(max_flows: u32) -> [(Self, u32); 2] {
        let buckets = crate::buckets_for(max_flows);
        [(Self::Buckets, buckets), (Self::Records, buckets * WAYS)]
    }
}
