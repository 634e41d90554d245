//! Reads and restores what an optimizer keeps beside the weights.

use std::collections::BTreeMap;

use sateen_model::{Action, Columns, Distinct, Parameter, Slot, all_finite};
use sateen_protocol::{Keys, Parts};

use crate::route::{Route, add_empty, cut_slices, slices};
use crate::{Edit, Error, Job, Result, Tuning};

/// An optimizer's state for one table or dense tensor.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slots {
    /// The update count.
    pub updates: u64,
    /// The ids of a table's rows. A dense tensor has none.
    pub ids: Vec<u64>,
    /// By slot name: the values for each of `ids`, or for the flattened tensor.
    pub values: BTreeMap<String, Vec<f32>>,
}

impl Job {
    /// Copies the optimizer's state for the table or dense tensor of this name.
    pub fn slots(&self, name: &str) -> Result<Slots> {
        let (parameter, mut slots) = (self.handle.look_up(name)??, Slots::default());
        self.handle.each_page(&parameter, Columns::Slots, |page| {
            slots.updates = slots.updates.max(page.updates);
            let mut columns = page.columns.into_iter();
            for slot in page.slots {
                let new = || vec![0.0; parameter.dense_len()];
                let all = slots.values.entry(slot.name).or_insert_with(new);
                match columns.next() {
                    Some(column) if parameter.is_table() => all.extend(column),
                    Some(column) => all[parameter.slice(page.keys[0])].copy_from_slice(&column),
                    None => {}
                }
            }
            slots.ids.extend(page.keys.into_iter().filter(|_| parameter.is_table()));
        })?;
        Ok(slots)
    }

    /// Returns the edits that restore this optimizer state. Slots and rows that `slots` lacks start
    /// afresh, and slots that the optimizer lacks are an error.
    pub fn slot_replacement(&self, name: &str, slots: &Slots) -> Result<Vec<Edit>> {
        let parameter = self.handle.look_up(name)??;
        let own = self.handle.describe(parameter.optimizer(), Tuning::default())?.1;
        if let Some(name) = slots.values.keys().find(|name| own.iter().all(|it| it.name != **name))
        {
            let wrong = format!("optimizer `{}` has no slot `{name}`", parameter.optimizer());
            return Err(Error::refused(parameter.invalid(wrong)));
        }
        if slots.updates > Action::MAX_UPDATES {
            return Err(Error::refused(parameter.invalid("an update count can be at most 2^53")));
        }
        let (sharding, width) = (self.handle.sharding()?, parameter.width());
        let mut keys = Keys::default();
        add_empty(&mut keys, sharding.shards_of(&parameter));
        let counts = Parts { keys: keys.into(), values: Vec::new() };
        let mut edits = vec![Edit::new(&parameter, Action::SetUpdates(slots.updates), counts)];
        let mut ids = slots.ids.clone();
        if parameter.is_table() && !own.is_empty() {
            if let Some(id) = Distinct::default().repeated(&ids) {
                return Err(Error::refused(parameter.invalid(format!("id {id} has two rows"))));
            }
            ids.extend(self.handle.keys_except(&parameter, &slots.ids)?);
        }
        let route = Route::new(&parameter, sharding, &ids);
        for slot in own {
            let mut values = widen(&parameter, &slot, slots)?;
            let parts = if parameter.is_table() {
                values.resize(ids.len() * width, slot.initial);
                route.place(&values)
            } else {
                values.resize(parameter.dense_len(), slot.initial);
                cut_slices(&parameter, &slices(&parameter, sharding), &values, "slot")?
            };
            edits.push(Edit::new(&parameter, Action::SetSlot(slot.name), parts));
        }
        Ok(edits)
    }
}

/// The values that `slots` has for `slot`, with one for each weight.
fn widen(parameter: &Parameter, slot: &Slot, slots: &Slots) -> Result<Vec<f32>> {
    let Some(values) = slots.values.get(&slot.name) else { return Ok(Vec::new()) };
    let rows = if parameter.is_table() { slots.ids.len() } else { parameter.dense_len() };
    let (own, width) = (slot.width(parameter.width()), parameter.width());
    if values.len() != rows * own || !all_finite(values) {
        let wrong = format!("expected {} finite values of the slot `{}`", rows * own, slot.name);
        return Err(Error::refused(parameter.invalid(wrong)));
    }
    Ok(values.iter().flat_map(|&value| std::iter::repeat_n(value, width / own)).collect())
}
