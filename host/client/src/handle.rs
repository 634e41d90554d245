//! The callers' side of the network thread: what a job, its tables and its tensors share.

use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use futures::future::LocalBoxFuture;
use sateen_model::{ContainerId, LaunchId, Mode, Parameter, Part, Sharding};
use sateen_spec::JobDir;
use sateen_wire::{Notice, Parcel, ServerStub, Welcome};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::spawn_local;

use crate::pushes::Pushes;
use crate::session::Session;
use crate::{Error, Result};

type Task = Box<dyn FnOnce(Rc<Session>) -> LocalBoxFuture<'static, ()> + Send>;

pub(crate) const ALL_SERVERS: usize = usize::MAX;

pub(crate) struct Handle {
    /// It holds at most one task for each blocked caller, and the pushes in flight.
    tasks: UnboundedSender<Task>,
    /// After `tasks`, whose end is the thread's signal.
    _thread: NetworkThread,
    pub(crate) welcome: Welcome,
    /// `None` outside the job.
    caller: Option<LaunchId>,
    /// As last heard.
    pub(crate) instances: AtomicU32,
    /// `None` unless this is a trainer.
    pub(crate) pushes: Option<Arc<Pushes>>,
}

/// Dropping it waits until the thread has taken its leave.
struct NetworkThread(Option<JoinHandle<std::io::Result<()>>>);

impl Drop for NetworkThread {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}

impl Handle {
    /// Starts the network thread, which ends when this is dropped.
    pub(crate) fn join(dir: JobDir, instance: Option<(String, u32)>) -> Result<Self> {
        let (tasks, mut queue) = unbounded_channel::<Task>();
        let id = instance.as_ref().map(|(group, instance)| ContainerId::new(group, *instance));
        let (joined, welcome) = mpsc::sync_channel(1);
        let serve = async move || {
            let instance = instance.as_ref().map(|(group, id)| (group.as_str(), *id));
            let (session, welcome) = match Session::join(dir, instance).await {
                Ok((session, welcome)) => (Rc::new(session), welcome),
                Err(error) => return drop(joined.send(Err(error))),
            };
            drop(joined.send(Ok(welcome)));
            let shared = session.clone();
            spawn_local(
                async move { tokio::join!(shared.stay_live(), shared.keep_storing_metrics()) },
            );
            while let Some(task) = queue.recv().await {
                spawn_local(task(session.clone()));
            }
            session.leave().await;
        };
        // The future is not `Send` once it runs, so it is made on the thread.
        let run = move || sateen_wire::block_on(serve());
        let thread = thread::Builder::new().name("sateen-client".into()).spawn(run);
        let _thread = NetworkThread(Some(thread.map_err(Error::io)?));

        let welcome: Welcome = welcome.recv().map_err(|_| Error::thread_gone())??;
        let pushes =
            welcome.trainer.map(|trainer| Pushes::new(trainer, welcome.mode, welcome.step));
        let caller = id.map(|id| LaunchId { id, launch: welcome.launch });
        let instances = welcome.instances.into();
        let handle = Self { tasks, _thread, instances, welcome, caller, pushes };
        let rejoined = handle.welcome.trainer.is_some_and(|trainer| trainer.incarnation > 1);
        if rejoined && handle.welcome.mode == Mode::Sync {
            // Its predecessor may have ended a step that is not applied yet.
            handle.await_step(handle.welcome.step)?;
        }
        Ok(handle)
    }

    fn spawn(&self, task: impl AsyncFnOnce(&Session) + Send + 'static) {
        // If the thread is gone, dropping the task tells whoever waits for it.
        drop(self.tasks.send(Box::new(|session| Box::pin(async move { task(&session).await }))));
    }

    /// Runs `task` on the network thread, and waits for it.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(&Session) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, result) = mpsc::sync_channel(1);
        self.spawn(async move |session| drop(done.send(task(session).await)));
        result.recv().map_err(|_| Error::thread_gone())?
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
        let reader = "only a trainer can push and take steps; set `trainer = true` in its group";
        self.pushes.as_ref().ok_or_else(|| Error::Invalid(reader.into()))
    }

    pub(crate) fn await_step(&self, step: u64) -> Result<u64> {
        self.call(async move |session| {
            let call = async |server: &ServerStub, _| server.await_step(step).await;
            let steps =
                session.broadcast("the trainers to reach a step", ALL_SERVERS, call).await?;
            Ok(steps.into_iter().min().unwrap_or(0))
        })
    }

    /// Returns whether some server wants this caller's initial values.
    pub(crate) fn declare(&self, parameter: &Arc<Parameter>) -> Result<bool> {
        let (parameter, by) = (parameter.clone(), self.welcome.trainer);
        self.call(async move |session| {
            let awaited = format!("{parameter} to get its initial values from the first trainer");
            let call = async |server: &ServerStub, _| server.declare(&parameter, by).await;
            // One server first, so that of two clashing declarations, one wins on all.
            session.broadcast(&awaited, 1, call).await?;
            Ok(session.broadcast(&awaited, ALL_SERVERS, call).await?.contains(&true))
        })
    }

    pub(crate) fn before_read(&self, parameter: &Parameter) {
        if let Some(pushes) = &self.pushes {
            pushes.before_read(parameter.id());
        }
    }

    /// Gives `take` each part's place and values, as they arrive.
    pub(crate) fn pull(
        &self,
        parameter: &Arc<Parameter>,
        parts: &Arc<[Part]>,
        mut take: impl FnMut(usize, Vec<f32>),
    ) -> Result<()> {
        self.before_read(parameter);
        let (arrived, arrivals) = mpsc::channel();
        let (shared_parameter, shared_parts) = (parameter.clone(), parts.clone());
        self.spawn(async move |session| {
            let call =
                async |server: &ServerStub, parcel: &Parcel<&Part>| server.pull(parcel).await;
            let done = |places, values| drop(arrived.send(Ok((places, values))));
            if let Err(error) = session.scatter(&shared_parameter, &shared_parts, call, done).await
            {
                drop(arrived.send(Err(error)));
            }
        });
        let mut missing = parts.len();
        while missing > 0 {
            let (places, values): (Vec<usize>, Vec<Vec<f32>>) =
                arrivals.recv().map_err(|_| Error::thread_gone())??;
            if !places
                .iter()
                .map(|&place| parameter.values_of(&parts[place].keys))
                .eq(values.iter().map(Vec::len))
            {
                return Err(Error::Failed(format!(
                    "{parameter}: a server sent a wrong number of values"
                )));
            }
            missing -= places.len();
            places.into_iter().zip(values).for_each(|(place, values)| take(place, values));
        }
        Ok(())
    }

    /// Returns once the push is on its way.
    pub(crate) fn push(&self, parameter: &Arc<Parameter>, parts: Vec<Part>) -> Result<()> {
        let pushes = self.trainer()?;
        if parts.is_empty() {
            return Ok(());
        }
        let ticket = pushes.begin(parameter, parts)?;
        self.spawn(async move |session| {
            let outcome = session.push(&ticket.push).await;
            ticket.settle(outcome);
        });
        Ok(())
    }
}

impl Drop for Handle {
    /// A push that was accepted from the caller is delivered, even if no step follows.
    fn drop(&mut self) {
        if let Some(pushes) = &self.pushes {
            pushes.drain();
        }
    }
}
