//! Copies an optimizer's result out of guest memory, and checks it in the same pass.

use std::iter;

use sateen_model::{Batch, Slot, all_finite, copy_finite};
use wasmtime::StoreContextMut;
use wasmtime::component::WasmList;

use crate::fault::Violation;
use crate::guest::Host;

/// A row with an input of this size can overflow under a correct optimizer, which multiplies up to
/// three such values. Below it, a result that is not finite is the plugin's fault.
const HUGE: f32 = 1e12;

/// Holds an optimizer's result until its call has returned.
#[derive(Default)]
pub(crate) struct Output {
    /// The name of each column, for messages.
    names: Vec<String>,
    columns: Vec<Vec<f32>>,
    awaited: bool,
    is_finite: bool,
}

impl Output {
    pub(super) fn name_columns(&mut self, slots: &[Slot]) {
        let slots = slots.iter().map(|slot| format!("slot `{}`", slot.name));
        self.names = iter::once("the weights".to_owned()).chain(slots).collect();
        self.columns.resize(self.names.len(), Vec::new());
    }

    /// Gets ready for the result of a batch with these columns.
    pub(super) fn expect(&mut self, input: &[Vec<f32>]) {
        assert_eq!(input.len(), self.columns.len(), "a batch holds the weights and every slot");
        for (column, input) in self.columns.iter_mut().zip(input) {
            column.resize(input.len(), 0.0);
        }
        (self.awaited, self.is_finite) = (true, true);
    }

    /// Checks the result once the call has returned. A row that has overflowed gets its old values
    /// back. Returns the number of such rows.
    pub(super) fn accept(&mut self, batch: &Batch<'_>) -> Result<usize, Violation> {
        if self.awaited {
            return Err(Violation("returned without calling `commit`".into()));
        }
        if self.is_finite {
            return Ok(0);
        }
        let (rows, mut left_out) = (batch.gradients.len() / batch.width, 0);
        for row in 0..rows {
            let span = |column: &[f32]| column.len() / rows * row..column.len() / rows * (row + 1);
            let mut results = self.columns.iter().map(|it| &it[span(it)]).zip(&self.names);
            let Some((values, name)) = results.find(|(values, _)| !all_finite(values)) else {
                continue;
            };
            let inputs = batch.columns.iter().map(Vec::as_slice).chain([batch.gradients]);
            if inputs.flat_map(|it| &it[span(it)]).all(|value| value.abs() < HUGE) {
                let what = if values.iter().any(|it| it.is_nan()) { "NaN" } else { "infinity" };
                return Err(Violation(format!("returned {what} in {name}")));
            }
            for (result, old) in self.columns.iter_mut().zip(batch.columns) {
                result[span(old)].copy_from_slice(&old[span(old)]);
            }
            left_out += 1;
        }
        Ok(left_out)
    }

    pub(super) fn columns(&mut self) -> &mut [Vec<f32>] {
        &mut self.columns
    }

    fn take(
        &mut self,
        store: &mut StoreContextMut<'_, Host<Self>>,
        given: &WasmList<WasmList<u32>>,
    ) -> wasmtime::Result<()> {
        let violation = |text: String| Err(Violation(text).into());
        if !std::mem::take(&mut self.awaited) {
            return violation("called `commit` twice, or outside `update`".into());
        }
        if given.len() != self.columns.len() {
            let (given, expected) = (given.len(), self.columns.len());
            return violation(format!("returned a wrong length: {given} columns, not {expected}"));
        }
        for (place, (column, name)) in self.columns.iter_mut().zip(&self.names).enumerate() {
            let Some(list) = given.get(&mut *store, place).transpose()? else { break };
            let values: &[f32] = bytemuck::cast_slice(list.as_le_slice(&*store));
            if values.len() != column.len() {
                let (given, expected) = (values.len(), column.len());
                return violation(format!(
                    "returned a wrong length for {name}: {given} values, not {expected}"
                ));
            }
            self.is_finite &= copy_finite(values, column);
        }
        Ok(())
    }
}

pub(super) fn commit(
    mut store: StoreContextMut<'_, Host<Output>>,
    (given,): (WasmList<WasmList<u32>>,),
) -> wasmtime::Result<()> {
    // Guest memory and the host's state cannot be borrowed from the store at the same time.
    let mut output = std::mem::take(&mut store.data_mut().kind);
    let taken = output.take(&mut store, &given);
    store.data_mut().kind = output;
    taken
}
