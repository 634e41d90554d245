//! Where records come from, and how they are split among the trainers.

use crate::Result;
use crate::examples::Examples;

/// A sequence of entries, nearly all of which are records.
pub(crate) trait Source {
    /// Goes back to the first entry.
    fn rewind(&mut self) -> Result<()>;

    /// Moves past one entry, and parses it only if `into` is given. False at the end.
    fn next(&mut self, into: Option<&mut Examples>) -> Result<bool>;

    /// Counts the entries, and notes where every `every`-th is.
    fn index(&mut self, every: u64) -> Result<u64>;

    /// Goes to an entry that [`Self::index`] has noted.
    fn seek(&mut self, entry: u64) -> Result<()>;

    /// What was found in the files, so that the user can see a wrong guess.
    fn describe(&self) -> &[String] {
        &[]
    }

    /// Fails if too many of the entries read were bad. Reaching the end makes the same check.
    fn end_pass(&mut self) -> Result<()> {
        Ok(())
    }
}

/// One reader's share of a source: every `readers`-th entry.
///
/// Each step moves all readers past the same entries, so all take the same number of steps, and a
/// step's number alone says where to resume.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub(crate) reader: usize,
    pub(crate) readers: usize,
    pub(crate) batch_size: usize,
}

impl Share {
    /// Moves past one step's entries, and fills `batch` if there is one. False if none was left.
    pub(crate) fn step(
        self,
        source: &mut dyn Source,
        mut batch: Option<&mut Examples>,
    ) -> Result<bool> {
        if let Some(batch) = &mut batch {
            batch.clear();
        }
        for entry in 0..self.batch_size * self.readers {
            if !source.next(batch.as_deref_mut().filter(|_| entry % self.readers == self.reader))? {
                return Ok(entry > 0);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Clicks;

    #[test]
    fn shares_cover_each_record_once_in_equally_many_steps() {
        let read = |reader, readers| {
            let (mut source, mut batch) = (Clicks::train(25), Examples::default());
            let (mut steps, mut records) = (0, Vec::new());
            while (Share { reader, readers, batch_size: 4 })
                .step(&mut source, Some(&mut batch))
                .unwrap()
            {
                records.extend(batch.records().map(|(_, features)| batch.ids[features].to_vec()));
                steps += 1;
            }
            (steps, records)
        };
        let (_, all) = read(0, 1);
        for reader in 0..3 {
            assert_eq!(read(reader, 3), (3, all.iter().skip(reader).step_by(3).cloned().collect()));
        }
    }
}
