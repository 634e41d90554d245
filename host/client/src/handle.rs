//! The connection state that a job, its tables and its tensors share, on the callers' threads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use sateen_model::{LaunchId, Mode, Parameter, ParameterId, Reply, Request, Sharding};
use sateen_protocol::{Client, Parts, Push, Pushes, ReadGuard};
use sateen_wire::{Notice, Welcome};

use crate::engine::Engine;
use crate::network::Network;
use crate::session::{Entry, Session};
use crate::timesheet::{Task, Timesheet};
use crate::{Error, Result};

/// The connection's role, which decides what happens when it opens a parameter that does not exist.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// A trainer creates the parameter.
    Trainer,
    /// A loader's group runs before the trainers start, so it cannot wait for them. It creates a
    /// table by storing rows.
    Loader,
    /// Any other container waits for a trainer to create the parameter.
    Reader,
    /// A process outside the job gets an error.
    Outsider,
}

pub(crate) struct Handle {
    /// The thread that talks to the master and the store.
    pub(crate) network: Network,
    /// The calls to the servers, and what carries them.
    pub(crate) client: Arc<Client>,
    pub(crate) engine: Engine,
    pub(crate) timesheet: Arc<Timesheet>,
    pub(crate) welcome: Welcome,
    /// This container's launch, or `None` outside the job.
    caller: Option<LaunchId>,
    pub(crate) access: Access,
    pub(crate) run_id: u64,
    pub(crate) seed: u64,
    pub(crate) swapped_optimizers: Vec<String>,
    /// The last generation of each parameter that this connection has dropped.
    pub(crate) dropped: Mutex<BTreeMap<ParameterId, u64>>,
    /// The size of this container's group, as last heard from the master.
    pub(crate) instances: AtomicU32,
    /// Held while an amendment's edits are sent, so that two amendments do not interleave.
    pub(crate) amending: Mutex<()>,
    /// Counts this connection's amendments and warm starts, which change rows within a step.
    pub(crate) rewrites: AtomicU64,
}

impl Handle {
    /// Starts the threads, which end when this is closed or dropped.
    pub(crate) fn join(entry: Entry) -> Result<Self> {
        let (id, terms, maps) = (entry.role.id().cloned(), entry.terms.clone(), entry.maps.clone());
        let credentials = entry.way.credentials().map_err(Error::io)?;
        let (network, welcome) = Network::join(entry)?;
        let access = match &id {
            None => Access::Outsider,
            Some(_) if welcome.trainer.is_some() => Access::Trainer,
            Some(_) if welcome.precedes_trainers => Access::Loader,
            Some(_) => Access::Reader,
        };
        let pushes =
            welcome.trainer.map(|trainer| Pushes::new(trainer, welcome.mode, welcome.step));
        let client = Client::new(pushes);
        let timesheet = Arc::<Timesheet>::default();
        if let Some(trainer) = client.pushes().cloned() {
            let timesheet = timesheet.clone();
            network.spawn(async move |session| timesheet.keep_telling(session, trainer).await);
        }
        let handle = Self {
            network,
            timesheet,
            engine: Engine::start(&client, (credentials, maps), terms.timeout)?,
            client,
            caller: id.map(|id| LaunchId { id, launch: welcome.launch }),
            access,
            run_id: terms.run_id,
            seed: terms.seed,
            swapped_optimizers: terms.swapped_optimizers,
            dropped: Mutex::default(),
            instances: welcome.instances.into(),
            amending: Mutex::default(),
            rewrites: 0.into(),
            welcome,
        };
        if handle.client.pushes().is_some() && handle.welcome.mode == Mode::Sync {
            // The step before this trainer's first may not be applied yet.
            handle.await_step(handle.welcome.step)?;
        }
        Ok(handle)
    }

    /// Runs `task` on the network thread, and waits for it. An interruption cancels it.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(&Session) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.network.start(task).wait()
    }

    /// Waits for a call to the servers.
    pub(crate) fn wait<T>(
        &self,
        call: impl Future<Output = std::result::Result<T, sateen_protocol::Error>>,
    ) -> Result<T> {
        self.engine.wait(call)?.map_err(Error::of_servers)
    }

    pub(crate) fn caller(&self) -> Result<LaunchId> {
        self.caller.clone().ok_or_else(|| Error::Invalid("only a container can do this".into()))
    }

    pub(crate) fn tell(&self, notice: Notice) -> Result<()> {
        let caller = self.caller()?;
        self.call(async move |session| {
            session.ask_master(async |master| master.tell(&caller, &notice).await).await
        })
    }

    pub(crate) fn sharding(&self) -> Result<Sharding> {
        self.welcome.map.as_ref().map(|map| map.sharding()).ok_or_else(Error::no_servers)
    }

    pub(crate) fn trainer(&self) -> Result<&Arc<Pushes>> {
        self.client.trainer().map_err(Error::of_servers)
    }

    pub(crate) fn ask(&self, awaited: String, request: Request) -> Result<Reply> {
        self.wait(self.client.ask(awaited, request))
    }

    pub(crate) fn await_step(&self, step: u64) -> Result<u64> {
        self.ask("the trainers to reach a step".into(), Request::AwaitStep(step))
            .map(|reply| reply.step())
    }

    /// Declares the parameter on its shards. Returns the number of its stored rows or slices.
    pub(crate) fn declare(&self, parameter: &Arc<Parameter>) -> Result<u64> {
        self.wait(self.client.declare(parameter))
    }

    /// Ends a trainer's step.
    pub(crate) fn step(&self) -> Result<()> {
        let _timed = self.timesheet.time(Task::Push);
        self.wait(self.client.step())
    }

    /// Stores those of `parts`' rows or slices that the servers lack.
    pub(crate) fn initialize(&self, parameter: &Arc<Parameter>, parts: Parts) -> Result<()> {
        self.rewrite(self.client.initialize(parameter, parts))
    }

    /// Waits for a call that changes rows within a step.
    pub(crate) fn rewrite(
        &self,
        call: impl Future<Output = std::result::Result<(), sateen_protocol::Error>>,
    ) -> Result<()> {
        let outcome = self.wait(call);
        self.rewrites.fetch_add(1, SeqCst);
        outcome
    }

    pub(crate) fn check_kept(&self, parameter: &Parameter) -> Result<()> {
        match self.dropped.lock().get(&parameter.id()) {
            Some(&last) if last >= parameter.generation() => {
                Err(Error::refused(parameter.invalid("it was dropped")))
            }
            _ => Ok(()),
        }
    }

    /// Registers a read in flight. Keep the returned guard until the servers have answered.
    pub(crate) fn begin_read(&self, parameter: &Parameter) -> Result<Option<ReadGuard>> {
        self.check_kept(parameter)?;
        self.engine.wait(self.client.begin_read(parameter))
    }

    /// Starts a push, and returns without its answer. On an error, `push` keeps its values.
    pub(crate) fn push(&self, push: &mut Push) -> Result<()> {
        let _timed = self.timesheet.time(Task::Push);
        self.trainer()?;
        self.check_kept(&push.parameter)?;
        self.wait(self.client.push(push))?;
        self.engine.send_full_frames();
        Ok(())
    }

    /// Waits for the pushes in flight.
    pub(crate) fn drain(&self) -> Result<()> {
        self.client.pushes().map_or(Ok(()), |pushes| self.wait(pushes.drain()))
    }

    /// Notes how an attached instance will have ended, once this connection closes.
    pub(crate) fn conclude(&self, outcome: std::result::Result<(), String>) {
        self.network.conclude(outcome);
    }

    /// Delivers the pushes in flight, even if no step follows, and then ends the threads.
    pub(crate) fn close(&self) -> Result<()> {
        let drained = self.drain().inspect_err(|error| {
            self.conclude(Err(format!("could not deliver its last pushes: {error}")))
        });
        self.engine.close();
        drained.and(self.network.close())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop(self.close());
    }
}
