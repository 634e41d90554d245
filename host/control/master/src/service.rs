//! Answers the master's RPC interface. No answer shows what a successor would not know.

use std::path::PathBuf;
use std::rc::Rc;

use sateen_coord::Attachment;
use sateen_model::{
    Applicant, Command, Conditions, ContainerId, Epoch, Exit, LaunchId, News, Reading, Refusal,
    Request, Seen, ShardMap, Trainer, TrainerId,
};
use sateen_planner::{Attaching, Input, Ticket};
use sateen_spec::{Readiness, SERVERS};
use sateen_wire::{Link, MasterService, Notice, Right, Welcome, check_metrics};

use crate::master::Master;

/// The service for one connection.
pub(crate) struct Service {
    pub(crate) master: Rc<Master>,
    pub(crate) connection: u64,
    pub(crate) right: Right,
}

impl Drop for Service {
    fn drop(&mut self) {
        self.master.core.clients.borrow_mut().hang_up(self.connection);
        let has_lease = |which: &LaunchId| self.is_attached(&which.id);
        if self.master.core.state.borrow_mut().heartbeats.hang_up(self.connection, has_lease) {
            self.master.core.touch();
        }
    }
}

impl Service {
    async fn once_stored<T>(&self, answer: T) -> T {
        self.master.core.durable().await;
        answer
    }

    fn is_attached(&self, id: &ContainerId) -> bool {
        self.master.core.stored.job.is_attached(&id.group)
    }

    /// Tells whether the caller should stop. Refuses one that has ended, or is not who it says.
    fn check(&self, caller: &LaunchId) -> Result<bool, Refusal> {
        if !self.is_attached(&caller.id) {
            self.right.check_member("speak for a container")?;
        }
        self.master.core.planner.borrow().is_stopping(caller)
    }

    fn hear(&self, caller: &LaunchId) {
        let heartbeats = &mut self.master.core.state.borrow_mut().heartbeats;
        if match self.is_attached(&caller.id) {
            true => heartbeats.renew(caller, self.connection),
            false => heartbeats.hear(caller, self.connection),
        } {
            self.master.core.touch();
        }
    }

    /// Welcomes a caller from outside the job, or an instance once it has a `launch`.
    async fn welcome(
        &self,
        id: Option<&ContainerId>,
        launch: impl AsyncFnOnce(&ContainerId) -> Result<u64, Refusal>,
    ) -> Result<Welcome, Refusal> {
        let (core, job) = (&self.master.core, &self.master.core.stored.job);
        // A server must not wait for the servers to be ready, which needs it to join first.
        let is_server = id.is_some_and(|id| id.group == SERVERS);
        if !is_server {
            core.await_ready().await?;
        }
        let launch = match id {
            Some(id) => launch(id).await?,
            None => 0,
        };
        let mut welcome = Welcome {
            mode: job.mode,
            step: 0,
            instances: 1,
            trainer: None,
            map: core.state.borrow().fleet.map().filter(|_| !is_server).cloned(),
            launch,
            precedes_trainers: id.is_some_and(|id| job.precedes_trainers(&id.group)),
        };
        let Some(id) = id else { return Ok(welcome) };
        let which = LaunchId { id: id.clone(), launch };
        welcome.instances = core.planner.borrow().size(&id.group)?;
        if let Some(trainer) = job.trainer(&id.group, id.instance) {
            let (trainer, step) = self.admit(&which, trainer).await?;
            (welcome.trainer, welcome.step) = (Some(trainer), step);
        }
        // This follows the admission, since it may dismiss the trainer, which admission would undo.
        core.observe(Input::Reached(id.clone(), Readiness::Connected));
        self.hear(&which);
        Ok(welcome)
    }

    /// Gives the applicant its place, and returns its launch.
    async fn seat(&self, id: &ContainerId, applicant: &Applicant) -> Result<u64, Refusal> {
        let core = &self.master.core;
        loop {
            let step = core.until(|planner| planner.attach(id, applicant, core.now())).await?;
            core.touch();
            if let Attaching::Attached(launch) = step {
                // The lease begins now, in case the process dies before it is welcomed.
                self.hear(&LaunchId { id: id.clone(), launch });
                return Ok(launch);
            }
        }
    }

    /// The trainer's new incarnation, and the step that it goes on with.
    async fn admit(&self, which: &LaunchId, id: TrainerId) -> Result<(Trainer, u64), Refusal> {
        let (core, container) = (&self.master.core, &which.id);
        self.master.rewinds.await_replay_holds().await?;
        self.check(which)?;
        let trainer = Trainer { id, incarnation: core.incarnation(container) + 1 };
        core.state.borrow_mut().incarnations.insert(container.to_string(), trainer.incarnation);
        // Store the incarnation first, so that a successor cannot hand it out again.
        core.durable().await;
        let admitted = core.on_roster(async |server| server.ask(&Request::Admit(trainer)).await);
        Ok((trainer, admitted.await?.step()))
    }

    fn notice(&self, caller: LaunchId, notice: Notice) -> Result<(), Refusal> {
        let core = &self.master.core;
        self.check(&caller)?;
        let id = caller.id;
        core.observe(match notice {
            Notice::Ready => Input::Reached(id, Readiness::Signalled),
            Notice::GiveUp(reason) => Input::GaveUp(id, core.fit_to_show(&reason)),
            Notice::Answer { message, outcome } => {
                let outcome = outcome.map_err(|reason| core.fit_to_show(&reason));
                Input::Answered { id, message: Ticket(message), outcome }
            }
            Notice::Detach(_) if !self.is_attached(&id) => return Ok(()),
            Notice::Detach(Ok(())) => Input::Exited(id, Exit::Status { code: 0, last_words: None }),
            Notice::Detach(Err(how)) => Input::Exited(id, Exit::Removed(core.fit_to_show(&how))),
            Notice::StopJob => {
                self.right.check_member("stop the job")?;
                tracing::info!("{id} asks for the job to be stopped");
                Input::Stop { force: false }
            }
        });
        Ok(())
    }

    async fn news(&self, caller: LaunchId, seen: Seen) -> Result<News, Refusal> {
        let (core, group) = (&self.master.core, &caller.id.group);
        self.check(&caller)?;
        if seen.conditions.is_none() {
            core.observe(Input::Listening(caller.id.clone()));
        }
        core.until(|planner| {
            let conditions = Conditions {
                stopping: planner.is_stopping(&caller)?,
                instances: planner.size(group)?,
                levels: core.state.borrow().levels.of(group),
                secrets: self.master.commands.secrets.versions.borrow().clone(),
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
        let id = instance.map(|(group, instance)| ContainerId::new(group, instance));
        let launch = async |id: &ContainerId| {
            self.right.check_member("join a group that Sateen starts")?;
            if self.is_attached(id) {
                return Err(Refusal::Invalid(format!("`{}` is attached; attach to it", id.group)));
            }
            self.master.core.until(|planner| planner.launch_of(id)).await
        };
        self.once_stored(self.welcome(id.as_ref(), launch).await).await
    }

    async fn attach(&self, id: ContainerId, applicant: Applicant) -> Result<Welcome, Refusal> {
        let applicant = Applicant {
            host: self.master.core.fit_to_show(&applicant.host),
            is_watched: applicant.is_watched && self.master.core.stored.job.is_local(),
            ..applicant
        };
        self.once_stored(self.welcome(Some(&id), async |id| self.seat(id, &applicant).await).await)
            .await
    }

    async fn shard_map(&self, caller: LaunchId, after: Epoch) -> Result<ShardMap, Refusal> {
        let detached = self.master.core.until(|planner| planner.is_stopping(&caller).map(|_| None));
        tokio::select! {
            biased;
            ended = detached, if self.is_attached(&caller.id) => self.once_stored(ended).await,
            map = self.master.core.router.later_than(after) => Ok(ShardMap::clone(&map)),
            over = self.master.core.while_serving(|| None) => self.once_stored(over).await,
        }
    }

    async fn report(&self, new: Vec<(String, f64)>, durably: bool) -> Result<(), Refusal> {
        let mut metrics = self.master.core.state.borrow().metrics.clone();
        metrics.extend(
            new.into_iter().map(|(name, value)| (name, value.is_finite().then_some(value))),
        );
        check_metrics(metrics.keys())?;
        self.master.core.state.borrow_mut().metrics = metrics;
        if durably {
            self.master.core.durable().await;
        }
        Ok(())
    }

    fn beat(&self, caller: LaunchId) -> Result<(), Refusal> {
        match self.check(&caller) {
            Ok(_) => self.hear(&caller),
            Err(why) if self.master.core.planner.borrow().has_ended(&caller) => return Err(why),
            Err(_) => {}
        }
        Ok(())
    }

    fn read(&self, caller: LaunchId, reading: Reading) -> Result<(), Refusal> {
        if !matches!(reading, Reading::Follower { .. }) {
            self.check(&caller)?;
        }
        self.master.core.take_reading(self.connection, caller, reading);
        Ok(())
    }

    fn store(&self) -> Result<Attachment, Refusal> {
        let host = self.master.core.tenure.stores.hosts.first();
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
        self.check(&caller)?;
        let why = self.master.core.fit_to_show(&why);
        let size = self.master.core.planner.borrow_mut().keep_instances(&caller, why);
        self.once_stored(size).await
    }

    async fn save(
        &self,
        caller: LaunchId,
        folder: Option<PathBuf>,
        request: u64,
    ) -> Result<String, Refusal> {
        self.check(&caller)?;
        if folder.is_some() {
            self.right.check_member("name a folder on the job's machines")?;
        }
        folder.iter().try_for_each(|folder| self.master.core.cluster.check_durable(folder))?;
        let folder = folder.unwrap_or_else(|| self.master.core.own_checkpoints());
        self.command(request, Command::Save(folder)).await
    }

    async fn listen(&self, caller: LaunchId, seen: Seen) -> Result<News, Refusal> {
        self.once_stored(self.news(caller, seen).await).await
    }

    async fn command(&self, request: u64, command: Command) -> Result<String, Refusal> {
        self.once_stored(self.master.commands.command(request, command).await).await
    }
}
