//! Scans a block page by page, without keeping any state for the reader.

use sateen_checkpoint::column_widths;
use sateen_model::{Columns, Page};
use sateen_rows::Row;

use super::{Block, Values};

/// A page has about this many values and ids (1 MiB). The shard is locked while it is read.
const PAGE_VALUES: usize = 256 << 10;
const VALUES_AN_ID: usize = size_of::<u64>() / size_of::<f32>();

impl Block {
    pub(crate) fn page(&mut self, from: u64, wanted: Columns) -> Page {
        let layout = self.schema.versions_of.top();
        let (slots, columns) = match wanted {
            Columns::None => (Vec::new(), 0..0),
            Columns::Weights => (Vec::new(), 0..1),
            Columns::Slots => {
                self.arrange(&layout.ids, &layout.slots);
                (layout.slots.clone(), 1..1 + layout.slots.len())
            }
        };
        let (entries, next) = match &self.values {
            Values::Table(table) => {
                let widths = column_widths(&self.schema.parameter, &slots);
                let values: usize = widths.take(columns.end).skip(columns.start).sum();
                table.index.page(from, PAGE_VALUES.div_ceil(values + VALUES_AN_ID))
            }
            Values::Dense(dense) => {
                let mut keys = dense.0.range(from..).map(|(&key, _)| key);
                (Vec::from_iter(keys.next().map(|key| (key, key as Row))), keys.next())
            }
        };
        let updates = self.counted(&layout);
        if entries.is_empty() {
            return Page { slots, updates, next, ..Page::default() };
        }
        let records = self.read(&entries, &Vec::from_iter(columns));
        Page { keys: records.keys, columns: records.columns, slots, updates, next }
    }
}
