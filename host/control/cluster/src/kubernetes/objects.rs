//! Creates, inspects and deletes a job's objects for the user's commands, through the API server.

use std::time::Duration;

use sateen_credentials::{Certificates, Credentials, Token};
use sateen_spec::Job;
use sateen_wire::{CallError, PodStub, Tunnel};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::api::{Api, Error, Kind, Result, text};
use super::manifests::{Manifests, RUN_LABEL, SecretData, owned_by};
use super::pods::{Pod, Stage};
use super::template::merge;
use super::{Deployment, preflight};
use crate::kubernetes::agent::{AgentLink, PORT};

const POLL: Duration = Duration::from_millis(200);
/// After this long, a terminating pod's node is considered lost, and the pod is deleted by force.
const LEAVE_LIMIT: Duration = Duration::from_secs(30);
/// The time limit for Kubernetes' garbage collector, which can be far behind.
const COLLECTION_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct JobObjects {
    api: Api,
    pub(crate) deployment: Deployment,
}

/// What the API server says of the master's pod.
pub(crate) enum MasterPod {
    Running,
    /// The pod is not running yet, for this reason.
    Coming(String),
    /// The pod's image could not be pulled yet.
    Unpulled(String),
    /// The pod will not start unless someone fixes this problem.
    Stuck(String),
    /// The whole job has been deleted.
    Gone,
}

impl JobObjects {
    /// Finds the cluster, and checks that it will accept the job. Changes nothing.
    pub(crate) async fn survey(job: &Job) -> Result<Self> {
        let config = job.kubernetes.clone().unwrap_or_default();
        let (api, context) =
            Api::find(config.context.as_deref(), config.namespace.as_deref()).await?;
        let mut deployment = Deployment::new(&job.name, context, &api.namespace);
        deployment.server.clone_from(&api.server);
        preflight::survey(&api, job, &mut deployment).await?;
        Ok(Self { api, deployment })
    }

    /// Connects with the kubeconfig context that the job was started in, not the current one.
    pub(crate) async fn open(deployment: Deployment) -> Result<Self> {
        let (api, _) =
            Api::find(deployment.context.as_deref(), Some(&deployment.namespace)).await?;
        Ok(Self { api, deployment })
    }

    /// Creates the job's objects. Any ClusterRole owns the StatefulSet, which owns the rest.
    pub(crate) async fn create(
        &mut self,
        job: &Job,
        tokens: &[Token; 2],
        certificates: &Certificates,
        secrets: &[(String, Vec<u8>)],
    ) -> Result {
        let (api, manifests) = (&self.api, Manifests { job, deployment: &self.deployment });
        // No replicas until the pod's prerequisites exist, or the controller would back off.
        let (kind, mut stateful_set) = manifests.stateful_set(0);
        if self.deployment.sees_nodes {
            let (name, (kind, role)) = (self.deployment.global_name(), manifests.cluster_role());
            let (binding_kind, mut binding) = manifests.cluster_role_binding();
            // A ClusterRole can outlive its job, but deleting one in use would delete that job too.
            preflight::check_name(api, &self.deployment).await?;
            api.delete(kind, &name, None).await?;
            let owner =
                owned_by(kind, &name, text(&api.create(kind, &role).await?["metadata"]["uid"]));
            [&mut binding, &mut stateful_set].into_iter().for_each(|it| merge(it, &owner));
            self.create_anew(binding_kind, &binding).await?;
        }
        self.deployment.owner =
            Some(text(&api.create(kind, &stateful_set).await?["metadata"]["uid"]).into());
        let manifests = Manifests { job, deployment: &self.deployment };
        let parts = manifests.parts(&SecretData::new(tokens, certificates, secrets));
        for (kind, object) in parts.into_iter().chain(manifests.own_claim()) {
            self.create_anew(kind, &object).await?;
        }
        api.patch(Kind::STATEFUL_SET, &self.deployment.name(), &json!({"spec": {"replicas": 1}}))
            .await
    }

    /// Creates `object`, waiting for the garbage collector to remove the last run's of that name.
    async fn create_anew(&self, kind: Kind, object: &serde_json::Value) -> Result {
        let began = Instant::now();
        loop {
            match self.api.create(kind, object).await {
                Err(error) if error.is(Error::EXISTS) && began.elapsed() < COLLECTION_LIMIT => {
                    sleep(POLL).await
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    async fn exists(&self, kind: Kind, name: &str) -> Result<Option<serde_json::Value>> {
        let object = self.api.get(kind, name).await?;
        Ok(object.filter(|it| it["metadata"]["labels"][RUN_LABEL] == *self.deployment.run))
    }

    pub(crate) async fn master_pod(&self) -> Result<MasterPod> {
        let set = self.exists(Kind::STATEFUL_SET, &self.deployment.name()).await?;
        let (here, began) = (&self.api.server, &self.deployment.server);
        if set.is_none() && here != began {
            return Err(Error::other(format!(
                "the job is not on the cluster at {here}; set KUBECONFIG to one for {began}, where it began"
            )));
        }
        if set.is_none_or(|it| it["metadata"]["deletionTimestamp"].is_string()) {
            return Ok(MasterPod::Gone);
        }
        let pod = self.exists(Kind::POD, &self.deployment.master_pod()).await?;
        Ok(match pod.map(|it| Pod::from(it).stage) {
            Some(Stage::Running(_)) => MasterPod::Running,
            Some(Stage::Stuck(why)) => MasterPod::Stuck(why),
            Some(Stage::Unpulled(why)) => MasterPod::Unpulled(why),
            Some(Stage::Starting(why)) => MasterPod::Coming(why),
            Some(Stage::Unschedulable(why)) => {
                MasterPod::Coming(format!("its pod cannot be scheduled: {why}"))
            }
            Some(Stage::Ended(exit)) => MasterPod::Coming(format!("it {exit}")),
            None => MasterPod::Coming("it has no pod yet".into()),
        })
    }

    /// Opens a tunnel to a port of the master's pod.
    pub(crate) async fn tunnel(
        &self,
        port: u16,
    ) -> std::result::Result<impl Tunnel + use<>, CallError> {
        self.api
            .tunnel(&self.deployment.master_pod(), port)
            .await
            .map_err(|it| CallError::Lost(it.to_string()))
    }

    /// Connects to the agent of the master's pod.
    pub(crate) async fn link(
        &self,
        credentials: &Credentials,
    ) -> std::result::Result<AgentLink, CallError> {
        Ok(AgentLink(PodStub::over(self.tunnel(PORT).await?, credentials).await?))
    }

    /// Deletes the job, and returns when none of its pods is left.
    pub(crate) async fn remove(&self) -> Result {
        let (api, deployment) = (&self.api, &self.deployment);
        // A StatefulSet of this name may belong to a later run.
        let is_ours = self.exists(Kind::STATEFUL_SET, &deployment.name()).await?.is_some();
        if is_ours {
            api.delete(Kind::STATEFUL_SET, &deployment.name(), None).await?;
        }
        if deployment.sees_nodes && api.get(Kind::STATEFUL_SET, &deployment.name()).await?.is_none()
        {
            api.delete(Kind::CLUSTER_ROLE, &deployment.global_name(), None).await?;
        }
        let (began, own) = (Instant::now(), format!("{RUN_LABEL}={}", deployment.run));
        loop {
            let (pods, waited) = (api.list(Kind::POD, &own).await?, began.elapsed());
            let Some(first) = pods.first() else { return Ok(()) };
            if waited > LEAVE_LIMIT * 2 {
                return Err(Error::other(format!(
                    "the pod {} cannot be deleted",
                    text(&first["metadata"]["name"])
                )));
            }
            // The garbage collector would give each pod its whole grace period.
            let grace = u32::from(waited < LEAVE_LIMIT);
            let is_due = |it: &&serde_json::Value| {
                it["metadata"]["deletionGracePeriodSeconds"]
                    .as_u64()
                    .is_none_or(|own| own > grace.into())
            };
            for pod in pods.iter().filter(is_due) {
                api.delete(Kind::POD, text(&pod["metadata"]["name"]), Some(grace)).await?;
            }
            sleep(POLL).await;
        }
    }
}
