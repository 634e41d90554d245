//! Answers the master's RPC interface. No answer shows what a successor would not know.

use std::path::{Component, PathBuf};
use std::rc::Rc;

use sateen_coord::Attachment;
use sateen_model::{ContainerId, Epoch, LaunchId, Refusal, Request, ShardMap, Trainer, TrainerId};
use sateen_spec::{Readiness, SERVERS, VOLUME};
use sateen_wire::{Command, Conditions, MasterService, News, Notice, Seen, Welcome, check_metrics};

use crate::master::Master;
use crate::planner::{Input, Ticket};

/// One connection.
pub(crate) struct Service {
    master: Rc<Master>,
    connection: u64,
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.master.book.borrow_mut().heartbeats.hang_up(self.connection) {
            self.master.touch();
        }
    }
}

impl Service {
    pub(crate) fn new(master: Rc<Master>) -> Self {
        master.connections.update(|connections| connections + 1);
        Self { connection: master.connections.get(), master }
    }

    async fn once_stored<T>(&self, answer: T) -> T {
        self.master.durable().await;
        answer
    }

    fn hear(&self, caller: &LaunchId) {
        if self.master.book.borrow_mut().heartbeats.hear(caller, self.connection) {
            self.master.touch();
        }
    }

    async fn welcome(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal> {
        let (master, job) = (&self.master, &self.master.stored.job);
        let map = match instance {
            // They cannot be ready before they have joined.
            Some((SERVERS, _)) => None,
            _ => master.await_ready().await.map(|()| master.book.borrow().fleet.map().cloned())?,
        };
        let mut welcome =
            Welcome { mode: job.mode, step: 0, instances: 1, trainer: None, map, launch: 0 };
        let Some((group, instance)) = instance else { return Ok(welcome) };
        let id = ContainerId::new(group, instance);
        welcome.launch = master.until(|planner| planner.launch_of(&id)).await?;
        welcome.instances = master.planner.borrow().size(group)?;
        if let Some(trainer) = job.trainer(group, instance) {
            let (trainer, step) = self.admit(&id, trainer).await?;
            (welcome.trainer, welcome.step) = (Some(trainer), step);
        }
        // Only now, since this may dismiss the trainer, and its admission would undo that.
        master.observe(Input::Reached(id.clone(), Readiness::Connected));
        self.hear(&LaunchId { id, launch: welcome.launch });
        Ok(welcome)
    }

    /// The trainer's new incarnation, and the step that it goes on with.
    async fn admit(
        &self,
        container: &ContainerId,
        id: TrainerId,
    ) -> Result<(Trainer, u64), Refusal> {
        let master = &self.master;
        master.await_replay_holds().await?;
        let trainer = Trainer { id, incarnation: master.incarnation(container) + 1 };
        master.book.borrow_mut().incarnations.insert(container.to_string(), trainer.incarnation);
        // A successor must not hand it out again.
        master.durable().await;
        let admitted = master.on_roster(async |server| server.ask(&Request::Admit(trainer)).await);
        Ok((trainer, admitted.await?.step()))
    }

    fn notice(&self, caller: LaunchId, notice: Notice) -> Result<(), Refusal> {
        let master = &self.master;
        master.planner.borrow().is_stopping(&caller)?;
        let id = caller.id;
        master.observe(match notice {
            Notice::Ready => Input::Reached(id, Readiness::Signalled),
            Notice::GiveUp(reason) => Input::GaveUp(id, master.fit_to_show(&reason)),
            Notice::Answer { message, outcome } => {
                let outcome = outcome.map_err(|reason| master.fit_to_show(&reason));
                Input::Answered { id, message: Ticket(message), outcome }
            }
            Notice::StopJob => {
                tracing::info!("{id} asks for the job to be stopped");
                Input::Stop { force: false }
            }
        });
        Ok(())
    }

    async fn news(&self, caller: LaunchId, seen: Seen) -> Result<News, Refusal> {
        let (master, group) = (&self.master, &caller.id.group);
        master.planner.borrow().is_stopping(&caller)?;
        if seen.conditions.is_none() {
            master.observe(Input::Listening(caller.id.clone()));
        }
        master
            .until(|planner| {
                let conditions = Conditions {
                    stopping: planner.is_stopping(&caller)?,
                    instances: planner.size(group)?,
                    levels: master.book.borrow().levels.of(group),
                    secrets: master.secrets.borrow().clone(),
                };
                let message = seen.conditions.as_ref().and_then(|_| planner.fetch(&caller, &seen));
                let is_news = message.is_some() || seen.conditions.as_ref() != Some(&conditions);
                Ok(is_news.then_some(News { conditions, message }))
            })
            .await
    }
}

impl MasterService for Service {
    type Store = Attachment;

    async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal> {
        self.once_stored(self.welcome(instance).await).await
    }

    async fn shard_map(&self, after: Epoch) -> Result<ShardMap, Refusal> {
        tokio::select! {
            map = self.master.router.later_than(after) => Ok(ShardMap::clone(&map)),
            over = self.master.while_serving(|| None) => self.once_stored(over).await,
        }
    }

    async fn report(&self, new: Vec<(String, f64)>, durably: bool) -> Result<(), Refusal> {
        let mut metrics = self.master.book.borrow().metrics.clone();
        metrics.extend(
            new.into_iter().map(|(name, value)| (name, value.is_finite().then_some(value))),
        );
        check_metrics(metrics.keys())?;
        self.master.book.borrow_mut().metrics = metrics;
        if durably {
            self.master.durable().await;
        }
        Ok(())
    }

    fn beat(&self, caller: LaunchId) -> Result<(), Refusal> {
        if self.master.planner.borrow().has_ended(&caller) {
            return Err(Refusal::Fenced(format!("this launch of {} has ended", caller.id)));
        }
        if self.master.planner.borrow().is_stopping(&caller).is_ok() {
            self.hear(&caller);
        }
        Ok(())
    }

    fn store(&self) -> Result<Attachment, Refusal> {
        let host = self.master.tenure.stores.hosts.first();
        Ok(host.ok_or_else(|| Refusal::Invalid("this job's store is ZooKeeper".into()))?.attach())
    }

    async fn status(&self) -> Result<String, Refusal> {
        serde_json::to_string(&self.master.measure().await)
            .map_err(|error| Refusal::Failed(error.to_string()))
    }

    async fn tell(&self, caller: LaunchId, notice: Notice) -> Result<(), Refusal> {
        self.once_stored(self.notice(caller, notice)).await
    }

    async fn keep_instances(&self, caller: LaunchId, why: String) -> Result<u32, Refusal> {
        let why = self.master.fit_to_show(&why);
        let size = self.master.planner.borrow_mut().keep_instances(&caller, why);
        self.once_stored(size).await
    }

    async fn save(
        &self,
        caller: LaunchId,
        folder: Option<PathBuf>,
        request: u64,
    ) -> Result<String, Refusal> {
        self.master.planner.borrow().is_stopping(&caller)?;
        let is_plain =
            |it: &PathBuf| it.is_absolute() && it.components().all(|it| it != Component::ParentDir);
        let pods = self.master.stored.job.kubernetes.as_ref();
        if let Some((folder, pods)) = folder.as_ref().zip(pods)
            && (pods.volume.is_none() || !folder.starts_with(VOLUME) || !is_plain(folder))
        {
            return Err(Refusal::Invalid(format!(
                "{} would go with the master's pod; name a folder under {VOLUME}, where the job's \
                 `cluster.volume` is, or none",
                folder.display()
            )));
        }
        let folder = folder.unwrap_or_else(|| self.master.own_checkpoints());
        self.command(request, Command::Save(folder)).await
    }

    async fn listen(&self, caller: LaunchId, seen: Seen) -> Result<News, Refusal> {
        self.once_stored(self.news(caller, seen).await).await
    }

    async fn command(&self, request: u64, command: Command) -> Result<String, Refusal> {
        self.once_stored(self.master.command(request, command).await).await
    }
}
