//! The typed handle on an optimizer plugin.

mod commit;
mod input;

use sateen_model::{Batch, Role, Slot, SlotShape, Updated};
use wasmtime::component::{ComponentType, Lift, LinkerInstance, TypedFunc};

use crate::fault::Violation;
use crate::guest::{Guest, Host};
use crate::linked::{Kind, Linked};
use crate::signature::check_names;
use crate::{ConfigureError, Fault, Settings, Signature};
use commit::Output;
use input::Input;

/// The most slots of an optimizer, since each adds to the memory of every row.
const MAX_SLOTS: usize = 16;

impl Kind for Output {
    const ROLE: Role = Role::Optimizer;
    const CALL: &str = "update";

    fn link(imports: &mut LinkerInstance<'_, Host<Self>>) -> wasmtime::Result<()> {
        imports.func_wrap("commit", commit::commit)
    }
}

#[derive(Clone, Copy, ComponentType, Lift)]
#[component(enum)]
#[repr(u8)]
#[allow(dead_code, reason = "wasmtime makes these from their numbers")]
enum WitShape {
    #[component(name = "element")]
    Element,
    #[component(name = "row")]
    Row,
}

#[derive(ComponentType, Lift)]
#[component(record)]
struct WitSlot {
    name: String,
    shape: WitShape,
    initial: f32,
}

impl From<WitSlot> for Slot {
    fn from(WitSlot { name, shape, initial }: WitSlot) -> Self {
        let shape = match shape {
            WitShape::Element => SlotShape::Element,
            WitShape::Row => SlotShape::Row,
        };
        Self { name, shape, initial }
    }
}

/// A compiled optimizer, from which each thread makes an [`Optimizer`] of its own.
pub struct OptimizerPlugin(pub(crate) Linked<Output>);

impl OptimizerPlugin {
    pub fn signature(&self) -> &Signature {
        &self.0.signature
    }

    /// Starts an instance. Parameters that are not given take their defaults.
    pub fn configure(&self, given: &Settings) -> Result<Optimizer, ConfigureError> {
        let ((mut guest, update), slots) = self.0.configure::<Vec<WitSlot>, _, _>(given)?;
        let slots: Vec<Slot> = slots.into_iter().map(Slot::from).collect();
        guest.call(|_| Ok(check_slots(&slots)?))?;
        guest.0.data_mut().kind.name_columns(&slots);
        Ok(Optimizer { guest, update, slots })
    }

    /// Tries one update on values between -1 and 1, in an instance that nothing else uses.
    pub fn try_on_scratch(&self, given: &Settings) -> Result<(), ConfigureError> {
        const ROWS: usize = 9;
        const WIDTH: usize = 7;
        let wave =
            |turn: f32| Vec::from_iter((1..=ROWS * WIDTH).map(|it| (it as f32 * turn).sin()));
        let mut optimizer = self.configure(given)?;
        let slots = optimizer.slots.iter().map(|it| vec![it.initial; ROWS * it.width(WIDTH)]);
        let (columns, gradients) =
            (&Vec::from_iter([wave(1.0)].into_iter().chain(slots)), &wave(2.0));
        let batch = Batch {
            columns,
            gradients,
            width: WIDTH,
            sparse: true,
            step: 0,
            updates: 1,
            tuning: None,
        };
        Ok(optimizer.update(&batch).map(drop)?)
    }
}

fn check_slots(slots: &[Slot]) -> Result<(), Violation> {
    check_names("slots", slots.iter().map(|slot| slot.name.as_str()), MAX_SLOTS)?;
    match slots.iter().find(|slot| !slot.initial.is_finite()) {
        Some(slot) => Err(Violation(format!(
            "gave slot `{}` an initial value of {}",
            slot.name, slot.initial
        ))),
        None => Ok(()),
    }
}

/// A configured instance of an optimizer plugin. After a fault, make a new one.
pub struct Optimizer {
    guest: Guest<Output>,
    update: TypedFunc<(Input<'static>,), ()>,
    slots: Vec<Slot>,
}

impl Optimizer {
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// The new weights and slots: finite, and as long as the batch's own.
    ///
    /// The caller may swap the returned buffers with its own, instead of copying them.
    pub fn update(&mut self, batch: &Batch<'_>) -> Result<&mut [Vec<f32>], Fault> {
        self.apply(batch).map(|updated| updated.columns)
    }

    fn apply(&mut self, batch: &Batch<'_>) -> Result<Updated<'_>, Fault> {
        // A `TypedFunc` is covariant in its parameters, so this one takes any borrow.
        let update: &TypedFunc<(Input<'_>,), ()> = &self.update;
        let left_out = self.guest.call(|store| {
            store.data_mut().kind.expect(batch.columns);
            update.call(&mut *store, (Input(*batch),))?;
            Ok(store.data_mut().kind.accept(batch)?)
        })?;
        Ok(Updated { columns: self.guest.0.data_mut().kind.columns(), left_out })
    }
}

impl sateen_model::Optimizer for Optimizer {
    fn update(&mut self, batch: &Batch<'_>) -> Result<Updated<'_>, String> {
        self.apply(batch).map_err(|fault| fault.to_string())
    }
}
