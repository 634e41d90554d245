//! Reads a shard's whole file and its increments, as if they were one file.
//!
//! The reader begins with the newest file, and skips what a newer one has changed or removed. So
//! its caller never holds a row that it has to drop again. If the increments name too many ids to
//! remember, all files are read several times, each time for another share of the ids.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use sateen_model::{
    Distinct, Parameter, ParameterId, Precision, ShardId, Sharding, all_finite, mix,
};

use crate::manifest::{FORMAT, SavedFile};
use crate::shard_file::{END, Hashed, MAGIC, REMOVED, RUN, UPDATES, path_of};
use crate::{Checkpoint, CheckpointError, Result, SavedParameter};
use crate::{RowBatch, column_widths, run_keys};

/// The most ids that a reader remembers at a time, which take about 40 MiB.
const IDS_A_PASS: u64 = 1_500_000;

/// Something that a shard has of a parameter.
pub enum Item {
    /// The shard's own update count.
    Updates(u64),
    Keys(RowBatch),
    /// Rows of the table's [candidates](Parameter::candidates).
    Candidates(RowBatch),
}

enum Entry {
    Updates(u64),
    Run(RowBatch),
    Removed(Vec<u64>),
}

/// The saved parameters by id. Under the id of a table's candidates, that hidden table comes too.
type Known<'a> = BTreeMap<ParameterId, (&'a SavedParameter, Option<Parameter>)>;

impl Checkpoint {
    /// Visits a shard's items. Each is well-formed, but only `Ok` shows that the checksums match.
    pub fn read_shard(
        &self,
        shard: ShardId,
        visit: impl FnMut(&SavedParameter, Item) -> Result<()>,
    ) -> Result<()> {
        self.read_in_passes(shard, IDS_A_PASS, visit)
    }

    /// Visits the changes in a shard's files from the place `first` on, oldest first: a parameter's
    /// keys with their weights, and its removed keys. Only `Ok` shows that the checksums match.
    pub fn read_weights(
        &self,
        shard: ShardId,
        first: usize,
        mut visit: impl FnMut(ParameterId, (&[u64], &[f32]), &[u64]),
    ) -> Result<()> {
        let (sharding, chain) = (self.sharding()?, self.manifest.contents.chain(shard));
        let known = if first < chain.len() { self.known() } else { return Ok(()) };
        for (place, expected) in chain.iter().enumerate().skip(first) {
            // Within a file, a run wins over a removal, whichever comes first.
            let (mut stored, mut removed) = (HashSet::new(), Vec::new());
            let path = path_of(&self.path, shard, place);
            Reader::open(&path, expected, (shard, sharding), &known)?.read(
                expected,
                |id, entry| {
                    match entry {
                        Entry::Run(RowBatch { keys, columns, .. }) => {
                            stored.extend(
                                keys.iter().take_while(|_| place > 0).map(|&key| (id, key)),
                            );
                            visit(id, (&keys, &columns[0]), &[]);
                        }
                        Entry::Removed(keys) => removed.push((id, keys)),
                        Entry::Updates(_) => {}
                    }
                    Ok(())
                },
            )?;
            for (id, mut keys) in removed {
                keys.retain(|&key| !stored.contains(&(id, key)));
                visit(id, (&[], &[]), &keys);
            }
        }
        Ok(())
    }

    fn known(&self) -> Known<'_> {
        let mut known = Known::new();
        for saved in self.manifest.contents.parameters.values() {
            known.extend(saved.parameter.candidates().map(|it| (it.id(), (saved, Some(it)))));
            known.insert(saved.parameter.id(), (saved, None));
        }
        known
    }

    pub fn read_in_passes(
        &self,
        shard: ShardId,
        ids_a_pass: u64,
        mut visit: impl FnMut(&SavedParameter, Item) -> Result<()>,
    ) -> Result<()> {
        let chain = self.manifest.contents.chain(shard);
        let Some(sharding) = self.manifest.sharding().filter(|_| !chain.is_empty()) else {
            let path = path_of(&self.path, shard, 0);
            return Err(CheckpointError::damaged(&path, "the manifest does not list it"));
        };
        let known = self.known();
        let read = |place: usize, visit: &mut dyn FnMut(ParameterId, Entry) -> Result<()>| {
            let (path, expected) = (&path_of(&self.path, shard, place), &chain[place]);
            Reader::open(path, expected, (shard, sharding), &known)?.read(expected, visit)
        };

        let mut ids = 0;
        let bytes = chain[1..].iter().fold(0u64, |sum, file| sum.saturating_add(file.bytes));
        for place in (1..chain.len()).filter(|_| bytes / size_of::<u64>() as u64 > ids_a_pass) {
            read(place, &mut |_, entry| {
                if let Entry::Removed(keys) | Entry::Run(RowBatch { keys, .. }) = entry {
                    ids += keys.len() as u64;
                }
                Ok(())
            })?;
        }
        let (passes, mut counted) = (ids.div_ceil(ids_a_pass).max(1), BTreeSet::new());
        for pass in 0..passes {
            // The key is hashed twice, so that a restored index fills evenly in each pass.
            let is_due = |key: &u64| passes == 1 || mix(mix(*key)) % passes == pass;
            let mut newer = BTreeMap::<_, HashSet<u64>>::new();
            for place in (0..chain.len()).rev() {
                let mut met: BTreeMap<_, Vec<u64>> = BTreeMap::new();
                read(place, &mut |id, entry| {
                    let (saved, candidates) = &known[&id];
                    if let Entry::Removed(keys) | Entry::Run(RowBatch { keys, .. }) = &entry
                        && place > 0
                    {
                        met.entry(id).or_default().extend(keys.iter().copied().filter(is_due));
                    }
                    let item = match entry {
                        Entry::Updates(it) if candidates.is_none() && counted.insert(id) => {
                            Item::Updates(it)
                        }
                        Entry::Updates(_) | Entry::Removed(_) => return Ok(()),
                        Entry::Run(mut records) => {
                            let newer = newer.get(&id);
                            keep_only(&mut records, |key| {
                                is_due(key) && newer.is_none_or(|it| !it.contains(key))
                            });
                            match candidates {
                                _ if records.keys.is_empty() => return Ok(()),
                                Some(_) => Item::Candidates(records),
                                None => Item::Keys(records),
                            }
                        }
                    };
                    if saved.is_whole() { visit(saved, item) } else { Ok(()) }
                })?;
                met.into_iter().for_each(|(id, keys)| newer.entry(id).or_default().extend(keys));
            }
        }
        Ok(())
    }
}

fn keep_only(RowBatch { keys, columns, steps }: &mut RowBatch, is_wanted: impl Fn(&u64) -> bool) {
    fn retain<T: Copy>(values: &mut Vec<T>, stays: &[bool]) {
        let width = values.len() / stays.len();
        let mut end = 0;
        for place in (0..stays.len()).filter(|&place| stays[place]) {
            values.copy_within(place * width..(place + 1) * width, end);
            end += width;
        }
        values.truncate(end);
    }
    let stays = Vec::from_iter(keys.iter().map(is_wanted));
    if stays.contains(&false) {
        [keys, steps].into_iter().for_each(|values| retain(values, &stays));
        columns.iter_mut().for_each(|values| retain(values, &stays));
    }
}

struct Reader<'a> {
    path: &'a Path,
    file: Hashed<BufReader<File>>,
    shard: ShardId,
    sharding: Sharding,
    known: &'a Known<'a>,
    distinct: Distinct,
}

impl<'a> Reader<'a> {
    fn open(
        path: &'a Path,
        expected: &SavedFile,
        (shard, sharding): (ShardId, Sharding),
        known: &'a Known<'a>,
    ) -> Result<Self> {
        let file = File::open(path).map_err(CheckpointError::io(path))?;
        let bytes = file.metadata().map_err(CheckpointError::io(path))?.len();
        if bytes != expected.bytes {
            let how = format!("it has {bytes} bytes instead of {}", expected.bytes);
            return Err(CheckpointError::damaged(path, how));
        }
        let (file, distinct) = (Hashed::new(BufReader::new(file)), Distinct::default());
        Ok(Self { path, file, shard, sharding, known, distinct })
    }

    fn damaged(&self, how: &str) -> CheckpointError {
        CheckpointError::damaged(self.path, how)
    }

    fn take<T: bytemuck::Pod>(&mut self, len: usize) -> Result<Vec<T>> {
        self.file.take(len).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.damaged("it ends too early"),
            _ => CheckpointError::new(self.path, error),
        })
    }

    fn three(&mut self) -> Result<[u64; 3]> {
        self.take(3).map(|numbers| [numbers[0], numbers[1], numbers[2]])
    }

    fn read(
        mut self,
        expected: &SavedFile,
        mut visit: impl FnMut(ParameterId, Entry) -> Result<()>,
    ) -> Result<()> {
        if self.three()? != [MAGIC, FORMAT.into(), self.shard.0.into()] {
            return Err(self.damaged("its header is wrong"));
        }
        self.read_entries(&mut visit)?;
        match self.file.summary() == *expected {
            true => Ok(()),
            false => Err(self.damaged("its checksum does not match")),
        }
    }

    fn read_entries(
        &mut self,
        visit: &mut impl FnMut(ParameterId, Entry) -> Result<()>,
    ) -> Result<()> {
        loop {
            let [kind, id, number] = self.three()?;
            let id = ParameterId(id);
            let entry = match kind {
                END => return Ok(()),
                UPDATES => self.parameter(id).map(|_| Entry::Updates(number))?,
                RUN => Entry::Run(self.run(id, number)?),
                REMOVED => Entry::Removed(self.keys(id, number)?),
                _ => return Err(self.damaged("it holds an unknown entry")),
            };
            visit(id, entry)?;
        }
    }

    fn parameter(&self, id: ParameterId) -> Result<&'a Parameter> {
        let (saved, candidates) =
            self.known.get(&id).ok_or_else(|| self.damaged("it holds an unknown parameter"))?;
        Ok(candidates.as_ref().unwrap_or(&saved.parameter))
    }

    fn keys(&mut self, id: ParameterId, count: u64) -> Result<Vec<u64>> {
        let parameter = self.parameter(id)?;
        if !(1..=run_keys(parameter) as u64).contains(&count) {
            return Err(self.damaged("a run has a wrong length"));
        }
        let keys = self.take(count as usize)?;
        match self.sharding.holds(self.shard, parameter, &keys) {
            true => Ok(keys),
            false => Err(self.damaged("it holds a key of another shard")),
        }
    }

    fn run(&mut self, id: ParameterId, count: u64) -> Result<RowBatch> {
        let (parameter, keys) = (self.parameter(id)?, self.keys(id, count)?);
        if self.distinct.repeated(&keys).is_some() {
            return Err(self.damaged("a run holds a key twice"));
        }
        let steps = self.take(if parameter.storage().evicts() { keys.len() } else { 0 })?;
        let slots = match &self.known[&id] {
            (saved, None) => &saved.slots[..],
            (_, Some(_)) => &[],
        };
        let (rows, mut columns) = (parameter.values_of(&keys) / parameter.width(), Vec::new());
        for width in column_widths(parameter, slots) {
            let dtype = parameter.storage().dtype;
            let column = if columns.is_empty() && dtype != Precision::Float32 {
                dtype.decode(bytemuck::cast_slice(&self.take::<u16>(rows * width)?))
            } else {
                Some(self.take(rows * width)?)
            };
            let column = column.filter(|column| !parameter.is_trained() || all_finite(column));
            columns.push(column.ok_or_else(|| self.damaged("it holds NaN or infinity"))?);
        }
        Ok(RowBatch { keys, columns, steps })
    }
}
