//! The choices for a table that never stops growing.

use sateen_model::{Precision, Storage};

/// For [`Job::table_with`](crate::Job::table_with). By default, every id gets a row of `f32` and
/// keeps it.
///
/// ```
/// use sateen_client::{Precision, TableOptions};
///
/// let options = TableOptions::default().dtype(Precision::Bfloat16).admit_after(3).max_rows(1 << 30);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct TableOptions {
    pub(crate) storage: Storage,
    pub(crate) transfer: Precision,
}

impl TableOptions {
    /// How the weights are stored. An update is rounded up or down at random, so small ones add up.
    pub fn dtype(mut self, dtype: Precision) -> Self {
        self.storage.dtype = dtype;
        self
    }

    /// How this handle's rows and gradients travel. It alone may differ between callers.
    pub fn transfer(self, transfer: Precision) -> Self {
        Self { transfer, ..self }
    }

    /// An id gets its row in the update that is this many with it. Its earlier gradients are dropped.
    pub fn admit_after(mut self, updates: u32) -> Self {
        self.storage.admit_after = updates;
        self
    }

    /// The most ids without a row that are counted, 4,194,304 by default. The least recently seen
    /// are forgotten.
    pub fn max_candidates(mut self, ids: u64) -> Self {
        self.storage.max_candidates = ids;
        self
    }

    /// A row goes after this many steps without an update.
    pub fn evict_after(mut self, steps: u64) -> Self {
        self.storage.evict_after = Some(steps);
        self
    }

    /// Each shard has its share of this many rows. Beyond that, the least recently updated go.
    pub fn max_rows(mut self, rows: u64) -> Self {
        self.storage.max_rows = Some(rows);
        self
    }
}
