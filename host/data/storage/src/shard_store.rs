//! All that one server holds, and every decision about it. Any thread may call.
//!
//! Nothing here waits. A change returns a [`Receipt`], and its request is answered once the receipt
//! [is safe](ShardStore::is_safe). The caller sends [appends](ShardStore::outgoing) to the peers.

mod optimizers;
mod peers;
mod queries;
mod rooms;
mod saving;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use sateen_model::{
    Action, Closing, Mode, Parameter, ParameterId, ParameterRef, Part, Position, Purpose, Refusal,
    Reply, Report, Request, ServerId, ServerState, ShardId, Sharding, Stamp,
};

use crate::log::Log;
use crate::replica::{Replica, State};
use crate::roster::Roster;
use crate::schema::{Schemas, dropped};
use crate::{ApplyError, Budget, Receipt, Room, Schema, Shard, Worker};
use optimizers::Followed;
pub use optimizers::Loaded;
use peers::Peers;
use rooms::Rooms;
pub use saving::Origin;

/// Safety checks, all on in a server. The simulator turns each off, to show that it would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Safeguards {
    /// A shard ignores a duplicate push.
    pub duplicates: bool,
    /// A holder refuses an owner that was superseded.
    pub fencing: bool,
    /// A learner is sent the updates that come while a shard is copied to it.
    pub catch_up: bool,
}

impl Safeguards {
    pub const ALL: Self = Self { duplicates: true, fencing: true, catch_up: true };
}

pub struct ShardStore {
    id: ServerId,
    mode: Mode,
    sharding: Sharding,
    budget: Arc<Budget>,
    safeguards: Safeguards,
    schemas: Schemas,
    /// A replica for each of the job's shards. Those that this server does not hold are empty.
    shards: Vec<Replica<Shard>>,
    roster: Replica<Roster>,
    peers: Peers,
    rooms: Mutex<Rooms>,
    followed: Mutex<Followed>,
    /// The number of turns that shards have had at being written, in all saves.
    save_turns: AtomicU64,
}

impl ShardStore {
    /// Empty until it [follows](Self::follow) a plan and [installs](Self::install) a map.
    pub fn new(id: ServerId, mode: Mode, seed: u64, sharding: Sharding, memory: u64) -> Self {
        let budget = Budget::new(memory);
        let roster = Roster::new(mode, &[], &Position::default());
        let log = |id| Log::new(id).counted_in(&budget, sharding);
        Self {
            shards: sharding
                .shards()
                .map(|it| Replica::new(log(it), Shard::new(it, sharding, &budget)))
                .collect(),
            roster: Replica::new(log(sharding.roster()), roster),
            safeguards: Safeguards::ALL,
            schemas: Schemas { seed, ..Schemas::default() },
            peers: Peers::default(),
            rooms: Mutex::default(),
            followed: Mutex::default(),
            save_turns: AtomicU64::default(),
            id,
            mode,
            sharding,
            budget,
        }
    }

    #[must_use]
    pub fn with_safeguards(self, safeguards: Safeguards) -> Self {
        Self { safeguards, ..self }
    }

    pub fn id(&self) -> ServerId {
        self.id
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn sharding(&self) -> Sharding {
        self.sharding
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn schema(&self, id: ParameterId) -> Result<Arc<Schema>, Refusal> {
        self.schemas.get(id)
    }

    /// As [`Self::schema`], but refuses if a later parameter has taken the name.
    pub fn schema_of(&self, named: ParameterRef) -> Result<Arc<Schema>, Refusal> {
        let schema = self.schemas.get(named.id)?;
        let is_later = schema.parameter.generation() > named.generation;
        if is_later { Err(crate::schema::dropped(&schema.parameter)) } else { Ok(schema) }
    }

    fn shard(&self, id: ShardId) -> Result<&Replica<Shard>, Refusal> {
        let unknown = || Refusal::Invalid(format!("the job has no shard {id}"));
        self.shards.get(id.0 as usize).ok_or_else(unknown)
    }

    /// This server's replica of a shard, or of the roster.
    fn replica(&self, id: ShardId) -> Result<&Replica<dyn State>, Refusal> {
        if id == self.sharding.roster() { Ok(&self.roster) } else { Ok(self.shard(id)?) }
    }

    /// Refuses unless this server owns the shard. False while it is taking the shard over.
    pub fn is_serving(&self, shard: ShardId) -> Result<bool, Refusal> {
        self.replica(shard)?.log.lock().is_serving()
    }

    /// Whether the changes up to `receipt` would outlive this server. It refuses once this server
    /// cannot tell any more, and the request must then go to the new owner.
    pub fn is_safe(&self, receipt: &Receipt) -> Result<bool, Refusal> {
        self.replica(receipt.shard)?.log.lock().is_safe(receipt)
    }

    /// Adds a parameter to a shard, or checks it. Returns the number of its keys stored there.
    pub fn declare(
        &self,
        shard: ShardId,
        parameter: &Parameter,
    ) -> Result<(u64, Receipt), Refusal> {
        self.shard(shard)?.write(|shard| match self.schemas.is_outdated(parameter) {
            true => Err(dropped(parameter)),
            false => Ok(shard.declare(&self.schemas.declare(parameter)?) as u64),
        })
    }

    /// Stores initial values. `part` must have passed [`Shard::check_values`].
    pub fn initialize(&self, schema: &Schema, part: &Part) -> Result<Receipt, Refusal> {
        self.shard(part.shard)?.write(|shard| shard.initialize(schema, part)).map(|it| it.1)
    }

    /// Reads the weights of a part. In sync mode, `step` is the step that the trainer is in.
    pub fn pull(&self, schema: &Schema, part: &Part, step: u64) -> Result<Vec<f32>, Refusal> {
        Shard::check_keys(self.sharding, schema, part)?;
        let mut values = vec![0.0; schema.parameter.values_of(&part.keys)];
        self.pull_into(schema, part, step, &mut values).map(|()| values)
    }

    /// Reads a part that has passed [`Shard::check_keys`] into `to`, which must have room for it.
    pub fn pull_into(
        &self,
        schema: &Schema,
        part: &Part,
        step: u64,
        to: &mut [f32],
    ) -> Result<(), Refusal> {
        let replica = self.shard(part.shard)?;
        let mut shard = replica.serve(replica.state.lock())?;
        shard.check_reached(step)?;
        shard.pull(schema, &part.keys, to)
    }

    /// Whether a pull would have to wait for another thread.
    pub fn is_busy(&self, shard: ShardId) -> bool {
        self.shard(shard).is_ok_and(|replica| replica.state.is_locked())
    }

    /// Checks a push's part. It needs no shard.
    pub fn check_push(
        &self,
        schema: &Schema,
        purpose: &Purpose,
        part: &Part,
        worker: &mut Worker,
    ) -> Result<(), Refusal> {
        let parameter = &schema.parameter;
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
            () if purpose.has_values() => Shard::check_values(self.sharding, schema, part, worker),
            () if part.values.is_empty() => Shard::check_keys(self.sharding, schema, part),
            () => Err(parameter.invalid("this edit takes no values")),
        }
    }

    /// Stages a part in sync mode, and applies it otherwise. The part must have passed
    /// [`Self::check_push`], and be among those that `room` was [made](Self::make_room) for.
    pub fn push(
        &self,
        schema: &Schema,
        (stamp, purpose): (Stamp, &Purpose),
        part: Part,
        room: &Room,
        worker: &mut Worker,
    ) -> Result<Receipt, ApplyError> {
        if self.mode == Mode::Sync {
            return Ok(self.stage(schema, (stamp, purpose), part, room)?);
        }
        let applied = self.shard(part.shard)?.write(|shard| {
            if !self.safeguards.duplicates {
                shard.applied_pushes = Default::default();
            }
            match purpose {
                Purpose::Gradient(tuning) => {
                    let tuning = Some(tuning).filter(|it| !it.is_empty());
                    shard.apply(schema, stamp, tuning, &part, worker)
                }
                Purpose::Edit(edit) => Ok(shard.edit_once(schema, stamp, &edit.action, &part)?),
            }
        });
        applied.map(|it| it.1)
    }

    /// What [`Self::push`] does in sync mode.
    pub fn stage(
        &self,
        schema: &Schema,
        (stamp, purpose): (Stamp, &Purpose),
        part: Part,
        room: &Room,
    ) -> Result<Receipt, Refusal> {
        self.shard(part.shard)?
            .write(|shard| shard.stage(schema, stamp, purpose.edit(), part, room))
            .map(|it| it.1)
    }

    /// Applies a step or an amendment to one shard.
    pub fn close(
        &self,
        shard: ShardId,
        closing: &Closing,
        worker: &mut Worker,
    ) -> Result<Receipt, ApplyError> {
        let closed = self.shard(shard)?.write(|shard| {
            if let Some(amendment) = &closing.amendment {
                shard.check_reached(if self.mode == Mode::Sync { closing.step } else { 0 })?;
                shard.amend(amendment, &self.schemas);
                return Ok(());
            }
            if let Some(switch) = &closing.switch {
                let versions_of =
                    self.schemas.versions_of(&switch.optimizer).map_err(Refusal::Invalid)?;
                // Every holder has loaded the version, so failure means this one was superseded.
                versions_of.switch(switch.number, &switch.stack).map_err(|_| Refusal::StaleMap)?;
            }
            shard.close(closing, worker)
        });
        closed.map(|it| it.1)
    }

    /// Asks the roster. `None` means to ask again once the roster has changed.
    pub fn ask(&self, request: &Request) -> Result<(Option<Reply>, Receipt), Refusal> {
        self.roster.write(|roster| roster.ask(request))
    }

    /// The roster's change marker. Until it changes, only [`Request::AwaitTurn`] gets a new answer.
    pub fn mark(&self) -> (u64, u64) {
        self.roster.state.lock().mark()
    }

    /// The number of changes that this server has made to the roster.
    pub fn changes(&self) -> u64 {
        self.roster.state.lock().changes
    }

    /// The step that the roster has closed. Once the receipt is safe, have every shard's owner
    /// [apply](Self::close) it, and then call [`Self::applied`].
    pub fn closing(&self) -> Option<(Closing, Receipt)> {
        let closing = self.roster.write(|roster| {
            roster.close_if_due();
            Ok::<_, Refusal>(roster.closing().cloned())
        });
        closing.ok().and_then(|(closing, receipt)| Some((closing?, receipt)))
    }

    pub fn applied(&self, closing: &Closing) -> Result<(), Refusal> {
        let note = |roster: &mut Roster| {
            roster.applied(closing.key());
            Ok(())
        };
        self.roster.write(note).map(drop)
    }

    pub fn server_state(&self) -> ServerState {
        let (epoch, caught_up) = (self.epoch(), self.caught_up());
        let Followed { revision, candidate } = self.followed.lock().clone();
        // Read the faults after the revision, so they include any that kept a version on probation.
        let faults =
            self.schemas.loaded_versions.read().values().flat_map(|it| it.faults()).collect();
        ServerState { epoch, caught_up, revision, candidate, faults, ..ServerState::default() }
    }

    /// The job's step, if this server owns the roster.
    pub fn step(&self) -> Option<u64> {
        self.roster.serve(self.roster.state.lock()).ok().map(|roster| roster.step())
    }

    /// The server's report, without the figures that need a clock.
    pub fn report(&self) -> Report {
        let owned =
            self.sharding.shards().zip(&self.shards).filter(|(id, _)| self.is_serving(*id).is_ok());
        let sizes = owned.map(|(id, replica)| (id, replica.bytes())).collect();
        Report {
            server_state: self.server_state(),
            step: self.step(),
            memory_used: self.budget.used(),
            memory_limit: self.budget.limit(),
            sizes,
            ..Report::default()
        }
    }
}

#[cfg(test)]
mod tests;
