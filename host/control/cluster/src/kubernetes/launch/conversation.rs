//! The master's calls to a pod's agent: files, the launch, signals and the log.

use std::convert::Infallible;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use sateen_journal::JournalWriter;
use sateen_model::Refusal;
use sateen_spec::SERVERS;
use sateen_wire::{CallError, PodStub};
use tokio::time::{sleep, timeout};

use super::{CONFIRM_LIMIT, PodLaunch};
use crate::kubernetes::agent::{AgentLink, Call, Output, PORT};
use crate::kubernetes::layout;
use crate::{Exit, Progress, Signal};

/// The pause before reconnecting to an agent that did not answer.
const LINK_PAUSE: Duration = Duration::from_millis(200);

impl PodLaunch<'_> {
    /// Talks to the agent until it says that the container has ended. If the pod `is_adopted` from
    /// an earlier master, its container may be running, so a refusal is not a failed start.
    pub(super) async fn attend(&self, is_adopted: bool) -> Exit {
        let (mut address, mut removal) = (self.address.subscribe(), self.removal.subscribe());
        let exit = loop {
            let known = address.wait_for(Option::is_some).await.ok().and_then(|it| *it);
            let Some(address) = known.map(|ip| SocketAddr::new(ip, PORT).to_string()) else {
                return Exit::Lost;
            };
            let outcome = match PodStub::connect(&address, &self.cluster.credentials).await {
                Ok(stub) => self.converse(&AgentLink(stub)).await,
                // A refusal here comes from another pod, which has reused a deleted pod's address.
                Err(error) => Err(CallError::Lost(error.to_string())),
            };
            self.channel.link.take();
            match outcome {
                Ok(exit) => break exit,
                Err(CallError::Refused(why)) if !is_adopted && !self.is_started.get() => {
                    break Exit::NotStarted(why.to_string());
                }
                Err(error) => self.hold(format!("its pod does not answer: {error}")),
            }
            sleep(LINK_PAUSE).await;
        };
        if !self.is_evicted.get() && exit != Exit::Lost {
            return exit;
        }
        // An evicted or lost container has not finished its work, whatever its exit status.
        drop(timeout(CONFIRM_LIMIT, removal.wait_for(Option::is_some)).await);
        let evicted = self.is_evicted.get().then(|| "was evicted by its node".into());
        removal.borrow().clone().or(evicted).map_or(exit, Exit::Removed)
    }

    async fn converse(&self, link: &AgentLink) -> Result<Exit, CallError> {
        let dir = &self.cluster.dir;
        if !link.look().await?.has_job {
            let files =
                Some(layout::files_archive(dir, &self.which.id.group)).filter(|it| it.exists());
            for file in files.into_iter().chain([layout::folder_archive(dir), dir.job_file()]) {
                link.send(&file, &file).await?;
            }
        }
        link.write(&dir.address_file(), self.cluster.address.as_bytes()).await?;
        let mut revisions = self.cluster.revision.subscribe();
        self.furnish(link).await?;
        self.channel.link.replace(Some(link.clone()));
        let launch = Call::Launch(self.which.clone(), self.launch.clone().into());
        match link.ask::<Result<u32, Exit>>(&launch, &[]).await? {
            Ok(pid) => (self.tell)(Progress::Started(pid)),
            Err(exit) => return Ok(exit),
        }
        self.is_started.set(true);

        let keep_furnishing = async {
            while revisions.changed().await.is_ok() {
                self.furnish(link).await?;
            }
            std::future::pending::<Result<Infallible, CallError>>().await
        };
        tokio::select! {
            exit = self.follow(link) => exit,
            Err(error) = keep_furnishing => Err(error),
            Err(error) = self.pass_signals(link) => Err(error),
        }
    }

    /// Sends the pod the job's current secrets, and also the plugins if it is a server's pod.
    async fn furnish(&self, link: &AgentLink) -> Result<(), CallError> {
        let (dir, revision) = (&self.cluster.dir, *self.cluster.revision.borrow());
        let secrets = dir.secrets().names();
        for (name, value) in
            secrets.iter().filter_map(|name| Some((name, dir.secrets().get(name)?)))
        {
            link.ask::<()>(&Call::Secret(name.clone()), &value).await?;
        }
        let mut plugins = Vec::new();
        if self.which.id.group == SERVERS {
            let present = link.list(&dir.plugins()).await?;
            plugins.extend(
                fs::read_dir(dir.plugins())
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|it| PathBuf::from(it.file_name())),
            );
            plugins.retain(|name| name.extension().is_some_and(|it| it == "wasm"));
            for file in plugins
                .iter()
                .filter(|it| !present.contains_key(*it))
                .map(|it| dir.plugins().join(it))
            {
                // A plugin that is no longer used can be deleted at any time.
                link.send(&file, &file)
                    .await
                    .or_else(|error| if file.exists() { Err(error) } else { Ok(()) })?;
            }
        }
        link.ask::<()>(&Call::Retain { secrets, plugins }, &[]).await?;
        self.channel.revision.set(Some(revision));
        self.cluster.caught_up.notify_waiters();
        Ok(())
    }

    async fn pass_signals(&self, link: &AgentLink) -> Result<Infallible, CallError> {
        let (mut signals, mut sent) = (self.channel.signal.subscribe(), None);
        loop {
            sent = *signals
                .wait_for(|&due| due != sent)
                .await
                .map_err(|it| Refusal::Failed(it.to_string()))?;
            if let Some(signal) = sent {
                link.ask::<()>(&Call::Signal(signal), &[]).await?;
            }
        }
    }

    async fn follow(&self, link: &AgentLink) -> Result<Exit, CallError> {
        let (after, mut log) =
            (self.logged.borrow().clone(), JournalWriter::open(&self.log, self.launch.logs));
        loop {
            let follow =
                Call::Follow { after: after.clone(), knows_of_eviction: self.is_evicted.get() };
            let Output { lines, is_evicted, exit } = link.ask(&follow, &[]).await?;
            for line in lines {
                // A full disk costs log lines, but must not end the container.
                let _ = log.as_mut().map(|log| log.append(&line));
                self.logged.replace(line.time);
            }
            let has_time = *self.channel.signal.borrow() != Some(Signal::Kill);
            if is_evicted && !self.is_evicted.replace(true) && has_time {
                (self.tell)(Progress::Evicted);
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }
}
