//! Rows and slices as they are read, written and copied.

use std::iter;

use sateen_model::{Parameter, Slot};

/// The most weights in a run of rows. It is part of the format, and bounds a reader's memory.
const RUN_VALUES: usize = 16_384;

pub fn run_keys(parameter: &Parameter) -> usize {
    if parameter.is_table() { (RUN_VALUES / parameter.width()).max(1) } else { 1 }
}

/// A copy of some rows of a table, or of one slice of a dense tensor.
#[derive(Default)]
pub struct RowBatch {
    pub keys: Vec<u64>,
    /// The weights, then slots.
    pub columns: Vec<Vec<f32>>,
    /// Each row's last use, if the table evicts.
    pub steps: Vec<u64>,
}

pub fn column_widths(parameter: &Parameter, slots: &[Slot]) -> impl Iterator<Item = usize> {
    let width = parameter.width();
    iter::once(width).chain(slots.iter().map(move |slot| slot.width(width)))
}
