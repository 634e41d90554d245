//! All that one server holds, and every decision about it. Any thread may call.
//!
//! Nothing here waits. A change returns a [`Receipt`], and its request is answered once the receipt
//! [is safe](ShardStore::is_safe). The caller sends [appends](ShardStore::outgoing) to the peers.

mod bulk;
mod feeding;
mod optimizers;
mod peers;
mod queries;
mod rooms;
mod saving;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use sateen_model::{
    Closing, Mode, Parameter, ParameterId, ParameterRef, Position, Refusal, Reply, Report, Request,
    ServerId, ServerState, ShardId, Sharding,
};

use crate::log::Log;
use crate::replica::{Replica, State};
use crate::roster::Roster;
use crate::schema::{Schemas, dropped};
use crate::{Budget, Receipt, Schema, Shard};
use optimizers::Followed;
pub use optimizers::Loaded;
use peers::Peers;
use rooms::Rooms;
pub use saving::Origin;

pub struct ShardStore {
    id: ServerId,
    mode: Mode,
    sharding: Sharding,
    budget: Arc<Budget>,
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
            held_up: self
                .roster
                .serve(self.roster.state.lock())
                .map(|it| it.held_up())
                .unwrap_or_default(),
            memory_used: self.budget.used(),
            memory_limit: self.budget.limit(),
            sizes,
            ..Report::default()
        }
    }
}

#[cfg(test)]
mod tests;
