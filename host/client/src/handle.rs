//! The connection state that a job, its tables and its tensors share, on the callers' threads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;
use sateen_job_folder::JobDir;
use sateen_model::{
    ContainerId, LaunchId, Mode, Parameter, ParameterId, Part, Precision, Purpose, Reply, Request,
    Sharding,
};
use sateen_wire::{Notice, Parcel, ServerStub, Welcome};

use crate::network::Network;
use crate::pushes::{Pushes, ReadGuard};
use crate::scatter::Outgoing;
use crate::session::Session;
use crate::{Error, Gradient, Result};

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
    pub(crate) network: Network,
    pub(crate) welcome: Welcome,
    /// This container's launch, or `None` outside the job.
    caller: Option<LaunchId>,
    pub(crate) access: Access,
    pub(crate) run_id: u64,
    pub(crate) seed: u64,
    /// The last generation of each parameter that this connection has dropped.
    pub(crate) dropped: Mutex<BTreeMap<ParameterId, u64>>,
    /// The size of this container's group, as last heard from the master.
    pub(crate) instances: AtomicU32,
    /// The trainer's step and pushes in flight. `None` unless this is a trainer.
    pub(crate) pushes: Option<Arc<Pushes>>,
}

impl Handle {
    /// Starts the network thread, which ends when this is closed or dropped.
    pub(crate) fn join(dir: JobDir, instance: Option<(String, u32)>) -> Result<Self> {
        let id = instance.as_ref().map(|(group, instance)| ContainerId::new(group, *instance));
        let stored = dir.stored_job().map_err(Error::io)?;
        let (network, welcome) = Network::join(dir, stored.job.clone(), instance)?;
        let access = match &id {
            None => Access::Outsider,
            Some(_) if welcome.trainer.is_some() => Access::Trainer,
            Some(id) if stored.job.precedes_trainers(&id.group) => Access::Loader,
            Some(_) => Access::Reader,
        };
        let pushes =
            welcome.trainer.map(|trainer| Pushes::new(trainer, welcome.mode, welcome.step));
        let caller = id.map(|id| LaunchId { id, launch: welcome.launch });
        let (instances, run_id) = (welcome.instances.into(), stored.lineage.run().unwrap_or(0));
        let (seed, dropped) = (stored.job.seed, Mutex::default());
        let handle =
            Self { network, instances, welcome, caller, access, run_id, seed, dropped, pushes };
        if handle.pushes.is_some() && handle.welcome.mode == Mode::Sync {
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
        let reader =
            "only a trainer can push, edit and take steps; set `trainer = true` in its group";
        self.pushes.as_ref().ok_or_else(|| Error::Invalid(reader.into()))
    }

    pub(crate) fn ask(&self, awaited: String, request: Request) -> Result<Reply> {
        self.call(async move |session| session.ask(&awaited, &request).await)
    }

    pub(crate) fn await_step(&self, step: u64) -> Result<u64> {
        self.ask("the trainers to reach a step".into(), Request::AwaitStep(step))
            .map(|reply| reply.step())
    }

    /// Declares the parameter on every shard. Returns the number of its stored rows or slices.
    pub(crate) fn declare(&self, parameter: &Arc<Parameter>) -> Result<u64> {
        let parameter = parameter.clone();
        self.call(async move |session| session.declare(&parameter).await)
    }

    /// Ends a trainer's step.
    pub(crate) fn step(&self) -> Result<()> {
        let pushes = self.trainer()?;
        pushes.end_step(|ending, progress| {
            let end = Request::End(pushes.trainer, progress);
            self.network.spawn(async move |session| {
                ending.settle(session.ask("the other trainers to end their step", &end).await);
            });
        })
    }

    /// Stores those of `parts`' rows or slices that the servers lack.
    pub(crate) fn initialize(&self, parameter: &Arc<Parameter>, parts: Vec<Part>) -> Result<()> {
        let parameter = parameter.clone();
        self.call(async move |session| {
            let call =
                async |server: &ServerStub, parcel: &Parcel<&Part>| server.initialize(parcel).await;
            let outgoing = Outgoing {
                parameter: &parameter,
                parts: &parts,
                step: 0,
                transfer: Precision::Float32,
                purpose: &Purpose::default(),
            };
            session.scatter(outgoing, call, |_, ()| ()).await
        })
    }

    fn check_kept(&self, parameter: &Parameter) -> Result<()> {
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
        self.pushes.as_ref().map(|pushes| pushes.begin_read(parameter.id())).transpose()
    }

    /// Starts a push, and returns without its answer. On an error, `gradient` keeps its values.
    pub(crate) fn push(&self, gradient: &mut Gradient) -> Result<()> {
        let pushes = self.trainer()?;
        self.check_kept(&gradient.parameter)?;
        if gradient.parts.is_empty() {
            return Ok(());
        }
        let ticket = pushes.begin(gradient)?;
        self.network.spawn(async move |session| {
            let outcome = session.push(&ticket.push).await;
            ticket.settle(outcome);
        });
        Ok(())
    }

    /// Delivers the pushes in flight, even if no step follows, and then ends the network thread.
    pub(crate) fn close(&self) -> Result<()> {
        let drained = self.pushes.as_ref().map_or(Ok(()), |pushes| pushes.drain());
        drained.and(self.network.close())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop(self.close());
    }
}
