//! A server's part in saving a checkpoint.

use std::path::PathBuf;
use std::rc::Rc;

use sateen_model::{Position, Refusal};
use sateen_params::{Barrier, HoldId};
use sateen_wire::HoldService;

use crate::steps::Steps;

/// In sync mode, keeps the shards at one step until it is dropped.
pub(crate) struct Hold {
    steps: Rc<Steps>,
    id: HoldId,
}

impl Hold {
    pub(crate) fn take(steps: &Rc<Steps>) -> (Position, Self) {
        let (id, step) = steps.change(Barrier::hold);
        (Position { step, trainers: steps.read(Barrier::ended) }, Self { steps: steps.clone(), id })
    }
}

impl HoldService for Hold {
    async fn reach(&self, step: u64) -> Result<(), Refusal> {
        self.steps.change(|barrier| barrier.move_hold(self.id, step))?;
        self.steps.until(|barrier| barrier.step() >= step).await
    }

    async fn save(&self, folder: PathBuf, step: u64) -> Result<Vec<u8>, Refusal> {
        self.reach(step).await?;
        let schemas = self.steps.schemas.borrow().values().cloned().collect();
        let contents = self.steps.shards.save(folder, schemas).await?;
        // If it was released meanwhile, the shards are of different steps.
        self.steps.change(|barrier| barrier.move_hold(self.id, step))?;
        serde_json::to_vec(&contents).map_err(|error| Refusal::Failed(error.to_string()))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.steps.change(|barrier| barrier.release(self.id));
    }
}
