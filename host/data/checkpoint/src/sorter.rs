//! An external merge sort of a model's weights, in bounded memory, through unnamed temporary files.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};

/// The buffer size of each file that is read or written.
const BUFFER_BYTES: usize = 128 << 10;

/// The header before a row's or a slice's weights, which is also their sort key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Head {
    pub(crate) parameter: u64,
    pub(crate) key: i64,
    bytes: u64,
}

pub(crate) struct Sorter {
    folder: PathBuf,
    /// The bytes that are sorted in memory at a time, and the number of files merged into one.
    batch_bytes: usize,
    fan_in: usize,
    /// The headers of the current batch, each with its offset in `weights`.
    heads: Vec<(Head, usize)>,
    weights: Vec<u8>,
    /// Sorted files, by how often their contents have been merged.
    levels: Vec<Vec<File>>,
}

impl Sorter {
    pub(crate) fn new(folder: &Path, batch_bytes: usize, fan_in: usize) -> Self {
        let (heads, weights, levels) = (Vec::new(), Vec::new(), Vec::new());
        Self { folder: folder.to_owned(), batch_bytes, fan_in, heads, weights, levels }
    }

    pub(crate) fn add(&mut self, parameter: usize, key: i64, weights: &[u8]) -> io::Result<()> {
        let head = Head { parameter: parameter as u64, key, bytes: weights.len() as u64 };
        self.heads.push((head, self.weights.len()));
        self.weights.extend_from_slice(weights);
        if size_of_val(&self.heads[..]) + self.weights.len() >= self.batch_bytes {
            self.spill()?;
        }
        Ok(())
    }

    /// Visits all that was added, in order.
    pub(crate) fn drain(
        mut self,
        visit: impl FnMut(Head, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.spill()?;
        drop((self.heads, self.weights));
        merge(self.levels.into_iter().flatten().collect(), visit)
    }

    fn spill(&mut self) -> io::Result<()> {
        self.heads.sort_unstable_by_key(|&(head, _)| head);
        let mut file = self.write(|to| {
            let weights = |&(head, at): &(Head, usize)| &self.weights[at..][..head.bytes as usize];
            self.heads.iter().try_for_each(|it| put(to, it.0, weights(it)))
        })?;
        self.heads.clear();
        self.weights.clear();
        for level in 0.. {
            self.levels.resize_with(self.levels.len().max(level + 1), Vec::new);
            self.levels[level].push(file);
            if self.levels[level].len() < self.fan_in {
                break;
            }
            let full = std::mem::take(&mut self.levels[level]);
            file = self.write(|to| merge(full, |head, weights| put(to, head, weights)))?;
        }
        Ok(())
    }

    /// Returns a new file, ready to be read.
    fn write(&self, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> io::Result<File> {
        let mut to = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile_in(&self.folder)?);
        fill(&mut to)?;
        let mut file = to.into_inner()?;
        file.rewind().map(|()| file)
    }
}

fn put(to: &mut impl Write, head: Head, weights: &[u8]) -> io::Result<()> {
    to.write_all(bytemuck::bytes_of(&head))?;
    to.write_all(weights)
}

fn next_head(from: &mut impl BufRead) -> io::Result<Option<Head>> {
    if from.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut head = Head::zeroed();
    from.read_exact(bytemuck::bytes_of_mut(&mut head)).map(|()| Some(head))
}

fn merge(files: Vec<File>, mut visit: impl FnMut(Head, &[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut files =
        Vec::from_iter(files.into_iter().map(|file| BufReader::with_capacity(BUFFER_BYTES, file)));
    let (mut heads, mut weights) = (BinaryHeap::new(), Vec::new());
    for (place, file) in files.iter_mut().enumerate() {
        heads.extend(next_head(file)?.map(|head| Reverse((head, place))));
    }
    while let Some(Reverse((head, place))) = heads.pop() {
        weights.resize(head.bytes as usize, 0);
        files[place].read_exact(&mut weights)?;
        visit(head, &weights)?;
        heads.extend(next_head(&mut files[place])?.map(|head| Reverse((head, place))));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_come_back_in_order_however_often_they_are_merged() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let entry = |_| (random.usize(..3), random.i64(..), vec![random.f32(); random.usize(1..9)]);
        let mut entries = Vec::from_iter((0..2000).map(entry));
        let mut sorter = Sorter::new(folder.path(), 1000, 3);
        entries.iter().for_each(|(parameter, key, it)| {
            sorter.add(*parameter, *key, bytemuck::cast_slice(it)).unwrap()
        });
        assert!(sorter.levels.len() > 3);

        let mut sorted = Vec::new();
        let visit = |head: Head, weights: &[u8]| {
            sorted.push((head.parameter as usize, head.key, bytemuck::pod_collect_to_vec(weights)));
            Ok(())
        };
        sorter.drain(visit).unwrap();
        entries.sort_by_key(|&(parameter, key, _)| (parameter, key));
        assert_eq!(sorted, entries);
    }
}
