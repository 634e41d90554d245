//! Checks the parts of a frame. That needs no shard, and must pass before any part reaches one.

use sateen_model::{
    Action, Distinct, MAX_PART_VALUES, Part, Purpose, Refusal, Sharding, all_finite,
};

use crate::Schema;

impl Schema {
    /// Checks a part whose values, if it has any, are not used.
    pub fn check_keys(&self, sharding: Sharding, part: &Part<'_>) -> Result<(), Refusal> {
        let parameter = &self.parameter;
        if !sharding.holds(part.shard, parameter, part.keys) {
            return Err(parameter.invalid(format!("a key does not belong to shard {}", part.shard)));
        }
        if parameter.values_of(part.keys) > MAX_PART_VALUES {
            return Err(
                parameter.invalid(format!("a part can hold at most {MAX_PART_VALUES} values"))
            );
        }
        Ok(())
    }

    /// Checks parts that have a value for each weight.
    pub fn check_values(
        &self,
        sharding: Sharding,
        parts: &[Part<'_>],
        distinct: &mut Distinct,
    ) -> Result<(), Refusal> {
        let parameter = &self.parameter;
        for part in parts {
            self.check_keys(sharding, part)?;
            let (given, expected) = (part.values.len(), parameter.values_of(part.keys));
            if given != expected {
                return Err(parameter.invalid(format!("expected {expected} values, got {given}")));
            }
            if parameter.is_trained() && !all_finite(part.values) {
                return Err(parameter.invalid("the values hold NaN or infinity"));
            }
            if distinct.has_repeated(part.keys) {
                return Err(parameter.invalid("a part holds a key twice"));
            }
        }
        Ok(())
    }

    pub fn check_push(
        &self,
        sharding: Sharding,
        purpose: &Purpose,
        parts: &[Part<'_>],
        distinct: &mut Distinct,
    ) -> Result<(), Refusal> {
        let parameter = &self.parameter;
        let is_possible = match purpose.edit().map(|edit| &edit.action) {
            Some(Action::Assign) => true,
            Some(Action::Delete) => parameter.is_table(),
            Some(&Action::SetUpdates(count)) => {
                parameter.is_trained() && count <= Action::MAX_UPDATES
            }
            None | Some(Action::SetSlot(_)) => parameter.is_trained(),
        };
        match () {
            () if !is_possible => Err(parameter.invalid("it cannot be changed in this way")),
            () if purpose.has_values() => self.check_values(sharding, parts, distinct),
            () if parts.iter().all(|part| part.values.is_empty()) => {
                parts.iter().try_for_each(|part| self.check_keys(sharding, part))
            }
            () => Err(parameter.invalid("this edit takes no values")),
        }
    }
}
