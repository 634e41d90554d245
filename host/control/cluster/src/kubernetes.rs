//! Containers as pods. The master creates a pod for each launch, watches it through the API server,
//! and talks to its first process, the [`agent`].

pub(crate) mod agent;
mod api;
mod deployment;
mod launch;
mod layout;
mod manifests;
mod nodes;
mod objects;
mod pods;
mod preflight;
mod requests;
pub(crate) mod site;
mod template;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use k8s_openapi::ByteString;
use sateen_credentials::Credentials;
use sateen_job_folder::{JobDir, read_versioned};
use sateen_model::{ContainerId, LaunchId, Node, Refusal};
use sateen_spec::{Job, VOLUME, var};
use sateen_wire::CallError;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use crate::{Cluster, Exit, Launch, Local, Offer, Progress, Signal, Usage};
use agent::{AgentLink, Call};
use api::{Api, Cache, Kind};
pub(crate) use deployment::Deployment;
use launch::PodLaunch;
use manifests::Manifests;
pub(crate) use manifests::preview;
use nodes::KubeNode;
use pods::{Pod, Stage};
use requests::Requests;

/// The time limit for the first listing of the pods and nodes.
const LIST_LIMIT: Duration = Duration::from_secs(30);
/// The time limit for a pod's usage: `status` would rather leave a figure out than wait for it.
const USAGE_LIMIT: Duration = Duration::from_secs(2);
/// The time limit for every container to receive a new plugin or secret.
const SPREAD_LIMIT: Duration = Duration::from_secs(60);
/// A debounce, so that a burst of changes to pods recomputes the nodes' offers only once.
const OFFER_PAUSE: Duration = Duration::from_millis(200);
/// For this long after the scheduler last refused a group, the group is offered no node that has
/// refused it. So it tries each node in turn, however many there are.
const BARRED_FOR: Duration = Duration::from_secs(30);

pub(crate) struct Kubernetes {
    api: Api,
    dir: JobDir,
    job: Job,
    deployment: Deployment,
    credentials: Credentials,
    /// The master's own address. `local` reaches the master's own shim.
    address: String,
    local: Local,
    /// All pods of the namespace, since they all use the nodes' resources.
    pods: Rc<Cache<Pod>>,
    machines: Rc<Cache<KubeNode>>,
    /// The scheduler's reason for a refusal, and its time, by node and group.
    refusals: RefCell<BTreeMap<(String, String), (String, Instant)>>,
    launches: RefCell<BTreeMap<LaunchId, Rc<Channel>>>,
    /// Counts the changes to secrets and plugins.
    revision: watch::Sender<u64>,
    /// Notified when a container has caught up with `revision`, or has ended.
    caught_up: Notify,
}

/// How the master reaches one launch.
#[derive(Default)]
struct Channel {
    signal: watch::Sender<Option<Signal>>,
    link: RefCell<Option<AgentLink>>,
    /// The folder that was last lent to the container.
    loan: RefCell<Option<PathBuf>>,
    /// The revision of secrets and plugins that the pod has. `None` until the pod is seen running.
    revision: std::cell::Cell<Option<u64>>,
}

impl Kubernetes {
    /// Opens the cluster from the pod of a master that listens at `address`.
    pub(crate) async fn open(dir: &JobDir, job: &Job, address: &str) -> io::Result<Self> {
        let deployment: Deployment = read_versioned(&dir.deployment_file())?;
        let api = Api::in_cluster(&deployment.namespace).map_err(io::Error::other)?;
        let (pods, machines) = (Rc::<Cache<Pod>>::default(), Rc::<Cache<KubeNode>>::default());
        spawn_local(api.clone().watch(Kind::POD, pods.clone()));
        if deployment.sees_nodes {
            spawn_local(api.clone().watch(Kind::NODE, machines.clone()));
        }
        let listed = async {
            pods.listed().await;
            if deployment.sees_nodes {
                machines.listed().await;
            }
        };
        timeout(LIST_LIMIT, listed).await.map_err(|_| {
            io::Error::other(format!(
                "the API server did not list pods and nodes within {LIST_LIMIT:?}"
            ))
        })?;
        Ok(Self {
            api,
            dir: dir.clone(),
            job: job.clone(),
            deployment,
            credentials: dir.credentials()?,
            address: address.to_owned(),
            local: Local::of(dir)?,
            pods,
            machines,
            refusals: RefCell::default(),
            launches: RefCell::default(),
            revision: watch::Sender::new(1),
            caught_up: Notify::new(),
        })
    }

    fn manifests(&self) -> Manifests<'_> {
        Manifests { job: &self.job, deployment: &self.deployment }
    }

    fn channel(&self, which: &LaunchId) -> Rc<Channel> {
        self.launches.borrow_mut().entry(which.clone()).or_default().clone()
    }

    /// The link to a launch's agent, or `None` if its container shares `folder` with the master.
    fn link_for(&self, which: &LaunchId, folder: &Path) -> Result<Option<AgentLink>, CallError> {
        let is_on_volume = folder.starts_with(VOLUME) && !folder.starts_with(layout::STATE);
        if self.deployment.shares_volume && is_on_volume {
            return Ok(None);
        }
        let link = self.launches.borrow().get(which).and_then(|it| it.link.borrow().clone());
        link.map(Some).ok_or_else(|| CallError::Lost(format!("{} cannot be reached", which.id)))
    }
}

#[async_trait(?Send)]
impl Cluster for Kubernetes {
    fn nodes(&self, _: &[Node]) -> Vec<Offer> {
        if !self.deployment.sees_nodes {
            return vec![nodes::any().into()];
        }
        let Deployment { taken_elsewhere, devices_elsewhere, admitted, .. } = &self.deployment;
        let mut of_others = devices_elsewhere.clone();
        for (node, &taken) in taken_elsewhere {
            of_others.entry(node.clone()).or_default().add(&taken.into());
        }
        let pods = self.pods.all();
        let (own, others): (Vec<&Pod>, _) =
            pods.iter().map(|it| &**it).partition(|it| it.is_container_of(&self.deployment));
        pods::add_requests(&mut of_others, others.into_iter());
        let mut of_all = of_others.clone();
        pods::add_requests(&mut of_all, own.into_iter().filter(|it| it.removal.is_none()));
        let wants = Vec::from_iter(self.job.all_groups().filter(|it| !it.attached).map(|it| {
            let asked = || self.manifests().template(&it.name)["spec"].take();
            (
                admitted.get(&it.name).cloned().unwrap_or_else(asked),
                it.needs.resources.into(),
                it.name,
            )
        }));
        let refusals = &mut *self.refusals.borrow_mut();
        let recent = refusals.iter().filter(|(_, (_, at))| at.elapsed() < BARRED_FOR);
        let searching = BTreeSet::from_iter(recent.map(|((_, group), _)| group.clone()));
        refusals.retain(|(_, group), _| searching.contains(group));
        let offer = |machine: &Rc<KubeNode>| {
            let [of_others, of_all] =
                [&of_others, &of_all].map(|it| it.get(&machine.name).cloned().unwrap_or_default());
            let node = machine.node(of_others.resources());
            let bar = |(spec, booked, group): &(Value, Requests, String)| {
                let refused = || {
                    refusals.get(&(node.name.clone(), group.clone())).map(|(why, _)| why.clone())
                };
                Some((group.clone(), machine.bars(spec, &of_all, booked).or_else(refused)?))
            };
            Offer { bars: wants.iter().filter_map(bar).collect(), node }
        };
        self.machines.all().iter().map(offer).collect()
    }

    async fn run(
        &self,
        which: &LaunchId,
        node: &str,
        launch: &Launch,
        tell: &dyn Fn(Progress),
    ) -> Exit {
        let exit = PodLaunch::new(self, which, node, launch, tell).run().await;
        self.launches.borrow_mut().remove(which);
        self.caught_up.notify_waiters();
        if let Exit::Unscheduled(why) = &exit {
            let refusal = (format!("the scheduler says: {why}"), Instant::now());
            self.refusals.borrow_mut().insert((node.to_owned(), which.id.group.clone()), refusal);
        }
        exit
    }

    fn signal(&self, which: &LaunchId, signal: Signal) {
        self.channel(which).signal.send_modify(|sent| *sent = Some(signal).max(*sent));
    }

    async fn usage(&self) -> BTreeMap<ContainerId, Usage> {
        let lines = self.launches.borrow().clone();
        let measure = async |(which, channel): (LaunchId, Rc<Channel>)| {
            let link = channel.link.borrow().clone()?;
            Some((which.id, timeout(USAGE_LIMIT, link.look()).await.ok()?.ok()?.usage?))
        };
        let (mut all, others) =
            tokio::join!(self.local.usage(), join_all(lines.into_iter().map(measure)));
        all.extend(others.into_iter().flatten());
        all
    }

    /// Watches only the nodes, since the kubelet enforces memory limits.
    async fn monitor(&self, tell: &dyn Fn(Vec<Offer>)) {
        launch::delete_leftovers(self);
        let mut told = Vec::new();
        loop {
            let (pods, machines) = (self.pods.changed.notified(), self.machines.changed.notified());
            let offers = self.nodes(&[]);
            if offers != told {
                told.clone_from(&offers);
                tell(offers);
            }
            sleep(OFFER_PAUSE).await;
            tokio::select! {
                () = pods => {}
                () = machines => {}
                () = sleep(BARRED_FOR / 8) => {}
            }
        }
    }

    fn queues(&self) -> bool {
        true
    }

    fn host_of(&self, which: &LaunchId) -> Option<IpAddr> {
        match self.pods.get(&self.deployment.pod(which))?.stage {
            Stage::Running(address) => Some(address),
            _ => None,
        }
    }

    fn own_node(&self) -> Option<String> {
        std::env::var(var::NODE).ok()
    }

    fn check_durable(&self, folder: &Path) -> Result<(), Refusal> {
        let has_volume = self.job.kubernetes.as_ref().is_some_and(|it| it.volume.is_some());
        if has_volume
            && folder.starts_with(VOLUME)
            && folder.components().all(|it| it != Component::ParentDir)
        {
            return Ok(());
        }
        Err(Refusal::Invalid(format!(
            "{} would go with the master's pod; name a folder under {VOLUME}, where the job's \
             `cluster.volume` is, or none",
            folder.display()
        )))
    }

    async fn back_up_secret(&self, name: &str, value: Option<&[u8]>) -> io::Result<()> {
        let patch = json!({"data": {name: value.map(|it| ByteString(it.to_vec()))}});
        self.api
            .patch(Kind::SECRET, &self.deployment.secrets(), &patch)
            .await
            .map_err(io::Error::other)
    }

    async fn spread(&self, group: Option<&str>) -> io::Result<()> {
        self.revision.send_modify(|revision| *revision += 1);
        let wanted = *self.revision.borrow();
        let behind = || {
            let launches = self.launches.borrow();
            let mut chosen =
                launches.iter().filter(|(which, _)| group.is_none_or(|it| it == which.id.group));
            let (which, _) = chosen
                .find(|(_, channel)| channel.revision.get().is_some_and(|own| own < wanted))?;
            Some(which.id.clone())
        };
        let limit = Instant::now() + SPREAD_LIMIT;
        while let Some(id) = behind() {
            let late = |_| io::Error::other(format!("{id} did not get it within {SPREAD_LIMIT:?}"));
            tokio::time::timeout_at(limit, self.caught_up.notified()).await.map_err(late)?;
        }
        Ok(())
    }

    async fn lend(&self, to: &LaunchId, folder: &Path, files: &[PathBuf]) -> Result<(), CallError> {
        let Some(link) = self.link_for(to, folder)? else { return Ok(()) };
        // An interrupted loan leaves its files behind. A server has only one loan at a time.
        let earlier =
            self.launches.borrow().get(to).and_then(|it| it.loan.replace(Some(folder.into())));
        if let Some(earlier) = earlier {
            link.remove(&earlier).await?;
        }
        link.ask::<()>(&Call::Create(folder.into()), &[]).await?;
        for file in files {
            link.send(file, file).await?;
        }
        Ok(())
    }

    async fn take_back(&self, from: &LaunchId, folder: &Path) -> Result<(), CallError> {
        let Some(link) = self.link_for(from, folder)? else { return Ok(()) };
        let fetch = async {
            if !folder.exists() {
                return Err(Refusal::Failed(format!("{} is gone", folder.display())).into());
            }
            for file in link.list(folder).await?.keys().map(|name| folder.join(name)) {
                if !file.exists() {
                    link.fetch(&file, &file).await?;
                }
            }
            Ok(())
        };
        fetch.await.and(link.remove(folder).await)
    }
}
