//! A table's options: precision, admission and eviction.

use sateen_model::{Precision, Storage};

/// Options for [`Job::table_with`](crate::Job::table_with). By default, every id gets a row of
/// `f32` and keeps it.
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
    /// The precision of stored weights. Updates are rounded stochastically, so small ones add up.
    pub fn dtype(mut self, dtype: Precision) -> Self {
        self.storage.dtype = dtype;
        self
    }

    /// The precision of this handle's pulls and pushes. No other option may differ between callers.
    pub fn transfer(self, transfer: Precision) -> Self {
        Self { transfer, ..self }
    }

    /// An id gets a row with its `updates`-th update. Its earlier gradients are dropped.
    pub fn admit_after(mut self, updates: u32) -> Self {
        self.storage.admit_after = updates;
        self
    }

    /// The most candidates (ids not yet admitted) whose updates are counted, 4,194,304 by default.
    /// The least recently seen are forgotten.
    pub fn max_candidates(mut self, ids: u64) -> Self {
        self.storage.max_candidates = ids;
        self
    }

    /// Evicts a row after this many steps without an update.
    pub fn evict_after(mut self, steps: u64) -> Self {
        self.storage.evict_after = Some(steps);
        self
    }

    /// Caps the rows. A shard that exceeds its share evicts its least recently updated rows.
    pub fn max_rows(mut self, rows: u64) -> Self {
        self.storage.max_rows = Some(rows);
        self
    }
}
