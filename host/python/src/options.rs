//! The keyword arguments of `Job.table`.

use pyo3::prelude::*;
use sateen_client::{Init, Precision, TableOptions};

use crate::calls::invalid;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct TableChoices {
    init: String,
    scale: f32,
    dtype: String,
    transfer: String,
    admit_after: u32,
    max_candidates: Option<u64>,
    evict_after: Option<u64>,
    max_rows: Option<u64>,
}

impl TableChoices {
    pub(crate) fn check(&self, table: &str) -> PyResult<(Init, TableOptions)> {
        let unknown = |name: &str, known: &str, given: &str| {
            invalid(format!("table `{table}`: expected `{name}` to be {known}, got {given:?}"))
        };
        let init = match self.init.as_str() {
            "zeros" => Init::Zeros,
            "normal" => Init::Normal { std: self.scale },
            "uniform" => Init::Uniform { bound: self.scale },
            other => return Err(unknown("init", r#""zeros", "normal" or "uniform""#, other)),
        };
        let precision = |name: &str, given: &str| match given {
            "float32" => Ok(Precision::Float32),
            "float16" => Ok(Precision::Float16),
            "bfloat16" => Ok(Precision::Bfloat16),
            other => Err(unknown(name, r#""float32", "float16" or "bfloat16""#, other)),
        };
        let mut options = TableOptions::default()
            .dtype(precision("dtype", &self.dtype)?)
            .transfer(precision("transfer", &self.transfer)?)
            .admit_after(self.admit_after);
        options = self.max_candidates.map_or(options, |ids| options.max_candidates(ids));
        options = self.evict_after.map_or(options, |steps| options.evict_after(steps));
        Ok((init, self.max_rows.map_or(options, |rows| options.max_rows(rows))))
    }
}
