//! Scans, counts and looks up the rows that a table stores.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use sateen_model::{Answer, Columns, Page, Parameter, Query, ShardId};

use crate::handle::Handle;
use crate::{Error, Result, Table};

/// A scan joins pages until a batch has this many values and ids.
const BATCH_VALUES: usize = 256 << 10;
/// The most ids in one query of [`Table::contains`].
const IDS_A_QUERY: usize = 64 << 10;

/// Some stored rows of a table.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Rows {
    /// The rows' ids, in no particular order.
    pub ids: Vec<u64>,
    /// Their rows, one after another.
    pub values: Vec<f32>,
}

/// The batches of [`Table::scan`]. After an error, the next call tries the same batch again.
pub struct Scan {
    handle: Arc<Handle>,
    parameter: Arc<Parameter>,
    /// Where the next page begins.
    next: Option<Cursor>,
}

type Cursor = (ShardId, u64);

impl Table {
    /// Reads every stored row, in batches of up to 2 MiB, while training goes on.
    ///
    /// Each row that stays in the table is returned exactly once, even across moves and failovers,
    /// with its values when its batch is read. A row added or removed meanwhile may be left out.
    pub fn scan(&self) -> Result<Scan> {
        let next = self.stored()?.ok().map(|_| Cursor::default());
        Ok(Scan { handle: self.handle.clone(), parameter: self.parameter.clone(), next })
    }

    /// Whether each id has a stored row.
    pub fn contains(&self, ids: &[u64]) -> Result<Vec<bool>> {
        self.check_ids(ids.len())?;
        if self.stored()?.is_err() {
            return Ok(vec![false; ids.len()]);
        }
        let reading = self.handle.begin_read(&self.parameter)?;
        let (step, parameter) =
            (reading.as_ref().map_or(0, |it| it.step), self.parameter.reference());
        let (sharding, mut found) = (self.handle.sharding()?, Vec::with_capacity(ids.len()));
        for ids in ids.chunks(IDS_A_QUERY) {
            let mut by_shard = BTreeMap::<_, Vec<u64>>::new();
            ids.iter().for_each(|&id| by_shard.entry(sharding.of_row(id)).or_default().push(id));
            let answers = self.handle.query(by_shard.keys().copied().collect(), move |shards| {
                let keys = shards.iter().map(|shard| (*shard, by_shard[shard].clone())).collect();
                Query::Stored { parameter, step, keys }
            })?;
            let mut stored = HashSet::new();
            for answer in answers {
                let Answer::Keys(keys) = answer else { return Err(Error::unexpected(&answer)) };
                stored.extend(keys);
            }
            found.extend(ids.iter().map(|id| stored.contains(id)));
        }
        Ok(found)
    }
}

impl Scan {
    fn batch(&mut self) -> Result<Rows> {
        let (mut rows, mut next) = (Rows::default(), self.next);
        while let Some(from) =
            next.filter(|_| rows.values.len() + 2 * rows.ids.len() < BATCH_VALUES)
        {
            let page;
            (page, next) = self.handle.page(&self.parameter, from, Columns::Weights)?;
            rows.ids.extend(page.keys);
            page.columns.iter().for_each(|weights| rows.values.extend(weights));
        }
        self.next = next;
        Ok(rows)
    }
}

impl Iterator for Scan {
    type Item = Result<Rows>;

    fn next(&mut self) -> Option<Result<Rows>> {
        self.batch().map(|rows| (!rows.ids.is_empty()).then_some(rows)).transpose()
    }
}

impl Handle {
    /// Has the owner of each of `shards` answer the query that `about` makes for its share of them.
    pub(crate) fn query(
        &self,
        shards: Vec<ShardId>,
        about: impl Fn(&[ShardId]) -> Query + Send + 'static,
    ) -> Result<Vec<Answer>> {
        self.wait(self.client.query(shards, about))
    }

    /// The number of rows or slices that are stored.
    pub(crate) fn count(&self, parameter: &Parameter) -> Result<u64> {
        let (_reading, id) = (self.begin_read(parameter)?, parameter.reference());
        let shards = self.sharding()?.shards_of(parameter).collect();
        let answers = self.query(shards, move |shards| Query::Count(id, shards.to_vec()))?;
        let count = |answer| match answer {
            Answer::Count(count) => Ok(count),
            other => Err(Error::unexpected(&other)),
        };
        answers.into_iter().map(count).sum()
    }

    pub(crate) fn each_page(
        &self,
        parameter: &Parameter,
        columns: Columns,
        mut visit: impl FnMut(Page),
    ) -> Result<()> {
        let mut next = self.sharding()?.shards_of(parameter).min().map(|shard| (shard, 0));
        while let Some(from) = next {
            let page;
            (page, next) = self.page(parameter, from, columns)?;
            visit(page);
        }
        Ok(())
    }

    /// Reads one page of a scan. Also returns the cursor of the next page.
    fn page(
        &self,
        of: &Parameter,
        (shard, from): Cursor,
        columns: Columns,
    ) -> Result<(Page, Option<Cursor>)> {
        let (reading, parameter) = (self.begin_read(of)?, of.reference());
        let step = reading.as_ref().map_or(0, |reading| reading.step);
        let query = Query::Scan { parameter, step, shard, from, columns };
        let page = match self.query(vec![shard], move |_| query.clone())?.remove(0) {
            Answer::Page(page) => page,
            other => return Err(Error::unexpected(&other)),
        };
        let sharding = self.sharding()?;
        let later =
            sharding.shards().skip(shard.0 as usize + 1).find(|&it| sharding.has_share(it, of));
        let next = page.next.map(|from| (shard, from)).or(later.map(|shard| (shard, 0)));
        Ok((page, next))
    }
}
