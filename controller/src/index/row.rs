//! One cached object. Few are in use at any time, so the records of the others are kept compressed.

use std::{
    cell::{OnceCell, RefCell},
    collections::VecDeque,
    ops::Deref,
    rc::Rc,
    sync::Arc,
};

use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};
use serde::{Serialize, de::DeserializeOwned};

use super::{Key, Meta};

/// How many records make a kind's dictionary.
const SAMPLES: usize = 8;
/// A larger record would only slow the packing of all others.
const LARGEST_SAMPLE: usize = 2048;

/// Has its record, its packed form, or both.
pub(crate) struct Row<T> {
    pub meta: Meta,
    record: OnceCell<Arc<T>>,
    packed: Box<[u8]>,
    packer: Rc<Packer<T>>,
}

impl<T> Deref for Row<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.record.get_or_init(|| {
            self.packer.note_use(&self.meta.key);
            self.unpacked()
        })
    }
}

impl<T: PartialEq> Row<T> {
    pub(super) fn new(meta: Meta, record: Arc<T>, packer: &Rc<Packer<T>>) -> Self {
        packer.note_use(&meta.key);
        Self { meta, record: record.into(), packed: Box::default(), packer: packer.clone() }
    }

    /// Keeps only the packed form, provided that it gives the same record back.
    pub(super) fn pack(&mut self) {
        let Some(record) = self.record.get() else { return };
        if self.packed.is_empty() {
            let packed = self.packer.pack(record);
            self.packed =
                packed.filter(|it| self.packer.unpack(it).as_ref() == Some(&**record)).unwrap_or_default();
        }
        if !self.packed.is_empty() {
            self.record.take();
        }
    }
}

impl<T> Row<T> {
    /// The record, without leaving it unpacked.
    pub(super) fn unpacked(&self) -> Arc<T> {
        let unpack = || self.packer.unpack(&self.packed).expect("it was unpacked once already").into();
        self.record.get().cloned().unwrap_or_else(unpack)
    }
}

/// Turns a record into JSON and back.
pub(crate) struct Codec<T> {
    write: fn(&T) -> Option<Vec<u8>>,
    read: fn(&[u8]) -> Option<T>,
}

impl<T: Serialize + DeserializeOwned> Codec<T> {
    pub(super) const JSON: Option<Self> = Some(Self {
        write: |record| serde_json::to_vec(record).ok(),
        read: |json| serde_json::from_slice(json).ok(),
    });
}

/// What the rows of one table share.
pub(super) struct Packer<T> {
    codec: Option<Codec<T>>,
    /// Some of the first records. All others differ from these in little but their names and addresses.
    dictionary: OnceCell<Vec<u8>>,
    /// The rows that have been unpacked or made, oldest first.
    pub(super) in_use: RefCell<VecDeque<Key>>,
}

impl<T> Packer<T> {
    pub(super) fn new(codec: Option<Codec<T>>) -> Self {
        Self { codec, dictionary: OnceCell::new(), in_use: RefCell::default() }
    }

    fn note_use(&self, key: &Key) {
        self.in_use.borrow_mut().extend(self.codec.as_ref().map(|_| key.clone()));
    }

    /// Makes the dictionary, unless there is one.
    pub(super) fn learn<'a>(&self, rows: impl ExactSizeIterator<Item = &'a Row<T>>)
    where
        T: 'a,
    {
        self.dictionary.get_or_init(|| {
            let step = rows.len().div_ceil(SAMPLES).max(1);
            let samples = rows.step_by(step).filter_map(|row| (self.codec.as_ref()?.write)(row));
            samples.filter(|json| json.len() <= LARGEST_SAMPLE).flatten().collect()
        });
    }

    fn pack(&self, record: &T) -> Option<Box<[u8]>> {
        let json = (self.codec.as_ref()?.write)(record)?;
        Some(compress_prepend_size_with_dict(&json, self.dictionary.get()?)[..].into())
    }

    fn unpack(&self, packed: &[u8]) -> Option<T> {
        (self.codec.as_ref()?.read)(
            &decompress_size_prepended_with_dict(packed, self.dictionary.get()?).ok()?,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_record_is_small_and_reads_as_before() {
        let packer = Rc::new(Packer::new(Codec::JSON));
        let text = |n| format!("a record of which only the number {n} differs from any of the others");
        let mut rows = [1, 2].map(|n| Row::new(Meta::parse(&Default::default()), text(n).into(), &packer));
        packer.learn(rows[..1].iter());
        let row: &mut Row<String> = &mut rows[1];
        row.pack();
        assert!(row.record.get().is_none() && row.packed.len() < text(2).len() / 2);
        assert_eq!(**row, text(2));
        assert_eq!(packer.in_use.borrow().len(), 3, "it is to be packed again");
    }
}
