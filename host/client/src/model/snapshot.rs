//! One state of a model, as users read it.

use std::sync::Arc;

use sateen_model::{Element, Initial, ShardId};
use sateen_serving::TableView;

use crate::{Error, Result, Table};

/// One state of a [`Model`](crate::Model), which stays as it is. While it is held, the process keeps
/// the old value of each row that changes.
#[derive(Clone)]
pub struct Snapshot(pub(super) Arc<sateen_serving::Snapshot>);

impl Snapshot {
    /// The number of steps that it has had.
    pub fn step(&self) -> u64 {
        self.0.revision().step
    }

    fn table(&self, name: &str) -> Result<&TableView> {
        self.0.table(name).map_err(Error::refused)
    }

    /// The names of the tables that are kept, in no order.
    pub fn tables(&self) -> impl Iterator<Item = &str> {
        self.0.tables().map(|it| it.parameter().name())
    }

    /// The number of values in a table's row.
    pub fn dim(&self, table: &str) -> Result<usize> {
        self.table(table).map(|it| it.parameter().width())
    }

    /// The number of a table's stored rows.
    pub fn rows(&self, table: &str) -> Result<u64> {
        self.table(table).map(|it| it.rows() as u64)
    }

    /// What decides the values of a table's ids that have no row.
    pub fn initial(&self, table: &str) -> Result<Initial> {
        self.table(table).map(TableView::initial)
    }

    /// A row for each id. One that is not stored has the initial values that it has in the job.
    pub fn pull(&self, table: &str, ids: &[u64]) -> Result<Vec<f32>> {
        let values = ids.len() * self.dim(table)?;
        if values as u64 > Table::MAX_VALUES {
            let limit =
                format!("one call can take at most {} values, not {values}", Table::MAX_VALUES);
            return Err(Error::refused(self.table(table)?.parameter().invalid(limit)));
        }
        let mut rows = vec![0.0; values];
        self.pull_into(table, ids, &mut rows).map(|()| rows)
    }

    /// As [`Self::pull`], into `rows`.
    pub fn pull_into(&self, table: &str, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        let table = self.table(table)?;
        let (parameter, given) = (table.parameter(), rows.len());
        if given != ids.len() * parameter.width() {
            let why = format!(
                "expected room for {} rows of {} values, got {given} values",
                ids.len(),
                parameter.width()
            );
            return Err(Error::refused(parameter.invalid(why)));
        }
        table.pull(ids, rows);
        Ok(())
    }

    /// Whether each id has a stored row.
    pub fn contains(&self, table: &str, ids: &[u64]) -> Result<Vec<bool>> {
        self.table(table).map(|it| it.contains(ids))
    }

    /// The ids of a table's stored rows, in batches and in no order.
    pub fn ids(&self, table: &str) -> Result<impl Iterator<Item = Vec<u64>> + use<>> {
        let (own, table) = (self.clone(), self.table(table)?.parameter().name().to_owned());
        Ok((0..).map_while(move |shard| own.table(&table).ok()?.ids(ShardId(shard))))
    }

    /// A dense tensor's values in row-major order. A buffer has its elements' bytes, four to a value.
    pub fn dense(&self, name: &str) -> Result<&[f32]> {
        self.0.tensor(name).map(|it| &it.values[..]).map_err(Error::refused)
    }

    /// The type and the shape of a dense tensor or a buffer.
    pub fn describe(&self, name: &str) -> Result<(Element, Vec<u64>)> {
        let parameter = &self.0.tensor(name).map_err(Error::refused)?.parameter;
        Ok((parameter.element(), parameter.shape().1))
    }

    /// The name of each dense tensor and buffer, with a number that changes when its values do.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.tensors().map(|it| (it.parameter.name(), it.version))
    }
}
