//! The objects that make up a job.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use sateen_credentials::{Certificates, Token};
use sateen_model::{ContainerId, LaunchId};
use sateen_spec::{Job, MASTER, SERVERS, VOLUME, var};
use serde_json::{Value, json};

use super::Deployment;
use super::api::{Kind, items};
use super::deployment::slug;
use super::nodes::REQUIRED;
use super::template::{MAIN, lay_over, merge};
use crate::kubernetes::agent::POD_COMMAND;
use crate::kubernetes::layout;

pub(super) const JOB_LABEL: &str = "sateen/job";
pub(super) const RUN_LABEL: &str = "sateen/run";
pub(super) const GROUP_LABEL: &str = "sateen/group";
const INSTANCE_LABEL: &str = "sateen/instance";

/// The time that a server has to hand its shards over, when its pod is deleted.
const SERVER_GRACE_SECONDS: u64 = 120;
/// The size of the claim that is made for a job whose file names none.
const VOLUME_BYTES: u64 = 32 << 30;
/// The user and the group of pods that must not be root, as in the "distroless" images.
const NOT_ROOT: u32 = 65_532;
/// The RBAC verbs that the master needs on pods.
pub(super) const POD_VERBS: [&str; 5] = ["create", "delete", "get", "list", "watch"];
pub(super) const NODE_VERBS: [&str; 2] = ["list", "watch"];

/// The data of the job's Secrets: every pod's credentials, the master's token, and the user's.
pub(super) struct SecretData([BTreeMap<String, Vec<u8>>; 3]);

impl SecretData {
    pub(super) fn new(
        [token, master_token]: &[Token; 2],
        certificates: &Certificates,
        secrets: &[(String, Vec<u8>)],
    ) -> Self {
        let entry = |token: &Token| (layout::TOKEN.to_owned(), token.text().into_bytes());
        let files = certificates.files().map(|(name, pem)| (name.into(), pem.into()));
        Self([
            files.chain([entry(token)]).collect(),
            [entry(master_token)].into(),
            secrets.iter().cloned().collect(),
        ])
    }
}

/// The objects that `sateen run` and then the master would create, as a list for kubectl. This
/// needs no cluster, and the Secrets are empty.
pub(crate) fn preview(job: &Job) -> Value {
    let namespace = job.kubernetes.as_ref().and_then(|it| it.namespace.as_deref());
    let deployment = Deployment {
        run: "xxxxx".into(),
        sees_nodes: true,
        shares_volume: job.kubernetes.as_ref().is_some_and(|it| it.volume.is_some()),
        ..Deployment::new(&job.name, None, namespace.unwrap_or("default"))
    };
    let manifests = Manifests { job, deployment: &deployment };
    let roots =
        [manifests.cluster_role(), manifests.cluster_role_binding(), manifests.stateful_set(1)];
    let parts = manifests.parts(&SecretData(Default::default()));
    let all = roots
        .into_iter()
        .chain(parts)
        .chain(manifests.own_claim())
        .map(|(_, object)| object)
        .chain(manifests.samples().map(|(_, pod)| pod));
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(all)})
}

/// What the Pod Security level `restricted` asks of a pod.
fn restricted() -> Value {
    let user = json!({
        "runAsNonRoot": true, "runAsUser": NOT_ROOT, "runAsGroup": NOT_ROOT, "fsGroup": NOT_ROOT,
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let rights = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    // The image may not know the user, whose name and home PyTorch asks for.
    let env =
        json!([{"name": "USER", "value": "sateen"}, {"name": "HOME", "value": layout::SCRATCH}]);
    json!({"spec": {"securityContext": user, "containers": [{"name": MAIN, "securityContext": rights, "env": env}]}})
}

pub(super) fn owned_by(kind: Kind, name: &str, uid: &str) -> Value {
    json!({"metadata": {"ownerReferences": [kind.object(json!({"name": name, "uid": uid}))]}})
}

pub(super) struct Manifests<'a> {
    pub(super) job: &'a Job,
    pub(super) deployment: &'a Deployment,
}

impl Manifests<'_> {
    fn labels(&self) -> Value {
        json!({"app.kubernetes.io/managed-by": "sateen", JOB_LABEL: slug(&self.job.name), RUN_LABEL: self.deployment.run})
    }

    /// Adds the name, labels and namespace, and the StatefulSet as the owner once it exists.
    fn object(&self, kind: Kind, name: &str, fields: Value) -> (Kind, Value) {
        let mut object = kind.object(fields);
        merge(&mut object, &json!({"metadata": {"name": name, "labels": self.labels()}}));
        if kind.is_namespaced {
            merge(&mut object, &json!({"metadata": {"namespace": self.deployment.namespace}}));
        }
        if let Some(uid) = &self.deployment.owner {
            merge(&mut object, &owned_by(Kind::STATEFUL_SET, &self.deployment.name(), uid));
        }
        (kind, object)
    }

    fn binding(&self, kind: Kind, role: Kind, name: &str) -> (Kind, Value) {
        let account = json!({"kind": Kind::ACCOUNT.name, "name": self.deployment.name(), "namespace": self.deployment.namespace});
        let role = json!({"apiGroup": role.group, "kind": role.name, "name": name});
        self.object(kind, name, json!({"roleRef": role, "subjects": [account]}))
    }

    pub(super) fn cluster_role(&self) -> (Kind, Value) {
        let rules = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": NODE_VERBS}]);
        self.object(Kind::CLUSTER_ROLE, &self.deployment.global_name(), json!({"rules": rules}))
    }

    pub(super) fn cluster_role_binding(&self) -> (Kind, Value) {
        self.binding(Kind::CLUSTER_ROLE_BINDING, Kind::CLUSTER_ROLE, &self.deployment.global_name())
    }

    pub(super) fn stateful_set(&self, replicas: u32) -> (Kind, Value) {
        let (name, mut template) = (self.deployment.name(), self.master());
        merge(&mut template, &json!({"spec": {"serviceAccountName": name}}));
        let selector =
            json!({"matchLabels": {RUN_LABEL: self.deployment.run, GROUP_LABEL: MASTER}});
        let spec = json!({"replicas": replicas, "serviceName": name, "selector": selector, "template": template});
        self.object(Kind::STATEFUL_SET, &name, json!({"spec": spec}))
    }

    /// The objects that the master's pod needs before it can start.
    pub(super) fn parts(
        &self,
        SecretData([shared, master, secrets]): &SecretData,
    ) -> [(Kind, Value); 6] {
        let (deployment, name) = (self.deployment, self.deployment.name());
        let secret = |name: &str, content: &BTreeMap<String, Vec<u8>>| {
            let data =
                BTreeMap::from_iter(content.iter().map(|(key, it)| (key, ByteString(it.clone()))));
            self.object(Kind::SECRET, name, json!({"data": data}))
        };
        let rules = json!([
            {"apiGroups": [""], "resources": ["pods"], "verbs": POD_VERBS},
            {"apiGroups": [""], "resources": ["secrets"], "resourceNames": [deployment.secrets()], "verbs": ["patch"]},
        ]);
        [
            self.object(Kind::ACCOUNT, &name, json!({})),
            self.object(Kind::ROLE, &name, json!({"rules": rules})),
            self.binding(Kind::ROLE_BINDING, Kind::ROLE, &name),
            secret(&name, shared),
            secret(&deployment.master_token(), master),
            secret(&deployment.secrets(), secrets),
        ]
    }

    /// The claim of a job whose file names none. It is deleted with the job.
    pub(super) fn own_claim(&self) -> Option<(Kind, Value)> {
        let config =
            self.job.kubernetes.as_ref().filter(|it| it.volume.is_none() && !it.is_volatile)?;
        let size = json!({"requests": {"storage": config.volume_size.unwrap_or(VOLUME_BYTES).to_string()}});
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": size});
        Some(self.object(Kind::CLAIM, &self.deployment.own_claim(), json!({"spec": spec})))
    }

    /// A sample pod of each group.
    pub(super) fn samples(&self) -> impl Iterator<Item = (String, Value)> {
        self.job.all_groups().filter(|group| !group.attached).map(|group| {
            let pod = self.pod(&LaunchId { id: ContainerId::new(&group.name, 0), launch: 0 }, None);
            (group.name, pod)
        })
    }

    /// The master's pod as the StatefulSet would create it, less its account, which may not exist.
    pub(super) fn master_sample(&self) -> Value {
        self.object(
            Kind::POD,
            &format!("{}-{}", self.deployment.name(), self.deployment.run),
            self.master(),
        )
        .1
    }

    fn master(&self) -> Value {
        self.complete(&ContainerId::new(MASTER, 0), "Always")
    }

    /// A launch's pod, pinned to `node` by affinity, so that the scheduler still checks the node.
    pub(super) fn pod(&self, which: &LaunchId, node: Option<&str>) -> Value {
        let mut pod = self.complete(&which.id, "Never");
        if let Some(node) = node {
            let pin = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            // Selector terms are ORed, so the pin is added to each of the user's terms.
            let terms = pod
                .pointer_mut(&format!("/spec/affinity/nodeAffinity/{REQUIRED}/nodeSelectorTerms"));
            match terms.and_then(Value::as_array_mut).filter(|terms| !terms.is_empty()) {
                Some(terms) => terms.iter_mut().for_each(|term| merge(term, &pin)),
                None => merge(
                    &mut pod,
                    &json!({"spec": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [pin]}}}}}),
                ),
            }
        } else if which.id.group == SERVERS
            && self.job.servers.as_ref().is_some_and(|it| it.replicas > 1)
        {
            // No policy has chosen the node, so the scheduler must keep the copies apart.
            let servers =
                json!({"matchLabels": {RUN_LABEL: self.deployment.run, GROUP_LABEL: SERVERS}});
            let term = json!({"labelSelector": servers, "topologyKey": "kubernetes.io/hostname"});
            let apart = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]});
            merge(&mut pod, &json!({"spec": {"affinity": {"podAntiAffinity": apart}}}));
        }
        self.object(Kind::POD, &self.deployment.pod(which), pod).1
    }

    /// A group's default pod, with the user's templates merged over it.
    pub(super) fn template(&self, name: &str) -> Value {
        let Some(config) = &self.job.kubernetes else { return json!({}) };
        let group = self.job.all_groups().find(|it| it.name == name);
        let resources = match group.as_ref().map(|it| it.needs.resources) {
            Some(asks) => {
                let both = [("cpu", asks.millicpus, "m"), ("memory", asks.memory, "")].into_iter();
                let asked = BTreeMap::from_iter(
                    both.filter(|it| it.1 > 0)
                        .map(|(kind, it, unit)| (kind, format!("{it}{unit}"))),
                );
                json!({"requests": asked, "limits": asked})
            }
            None => json!({"requests": {"cpu": "100m", "memory": "256Mi"}}),
        };
        let grace = match &group {
            Some(_) if name == SERVERS => SERVER_GRACE_SECONDS,
            Some(group) => group.stop_grace.as_secs_f64().ceil() as u64,
            None => 5,
        };
        let mut pod = json!({"metadata": {}, "spec": {
            "automountServiceAccountToken": name == MASTER,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": grace,
            "containers": [{
                "name": MAIN,
                "image": config.images.get(name).unwrap_or(&config.image),
                "resources": resources,
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }],
        }});
        if self.deployment.is_restricted {
            merge(&mut pod, &restricted());
        }
        config
            .pod
            .iter()
            .chain(config.pods.get(name))
            .for_each(|template| lay_over(&mut pod, template));
        pod
    }

    /// A container's pod: its group's template, and the settings that no template can change.
    fn complete(&self, id: &ContainerId, restart_policy: &str) -> Value {
        let (deployment, is_master) = (self.deployment, id.group == MASTER);
        let named = self.job.kubernetes.as_ref().and_then(|it| it.volume.clone());
        let claim = named.or(self.own_claim().map(|_| deployment.own_claim()));
        let claim = claim.filter(|_| is_master || deployment.shares_volume);
        let (empty, secret) =
            (json!({"emptyDir": {}}), |name: String| json!({"secret": {"secretName": name}}));
        let mut mounts = vec![
            (
                "volume",
                VOLUME,
                claim.map_or(
                    empty.clone(),
                    |it| json!({"persistentVolumeClaim": {"claimName": it}}),
                ),
            ),
            ("scratch", layout::SCRATCH, empty.clone()),
            ("memory", layout::MEMORY, json!({"emptyDir": {"medium": "Memory"}})),
            ("credentials", layout::CREDENTIALS, secret(deployment.name())),
        ];
        if is_master {
            mounts.push(("master", layout::MASTER_TOKEN, secret(deployment.master_token())));
            mounts.push(("secrets", layout::SECRETS, secret(deployment.secrets())));
        } else {
            mounts.push(("state", layout::STATE, empty));
        }
        let mut pod = self.template(&id.group);
        let own_mounts =
            items(&pod["spec"]["containers"]).flat_map(|it| items(&it["volumeMounts"]));
        if own_mounts.into_iter().all(|it| it["mountPath"] != layout::SHARED_MEMORY) {
            // The runtime's own has 64 MiB, which the workers of a DataLoader overrun.
            mounts.push(("shm", layout::SHARED_MEMORY, json!({"emptyDir": {"medium": "Memory"}})));
        }
        let (mut volumes, mut places) = (Vec::new(), Vec::new());
        for (name, path, mut volume) in mounts {
            volume["name"] = format!("sateen-{name}").into();
            places.push(json!({"name": volume["name"], "mountPath": path}));
            volumes.push(volume);
        }
        let mut labels = self.labels();
        merge(
            &mut labels,
            &json!({GROUP_LABEL: slug(&id.group), INSTANCE_LABEL: id.instance.to_string()}),
        );

        merge(
            &mut pod,
            &json!({"metadata": {"labels": labels}, "spec": {
                "restartPolicy": restart_policy,
                "volumes": volumes,
                "containers": [{"name": MAIN, "volumeMounts": places, "env": [
                    {"name": var::HOME, "value": deployment.home()},
                    {"name": var::NODE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
                    {"name": var::ADDRESS, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                ]}],
            }}),
        );
        let main = items(&pod["spec"]["containers"]).position(|it| it["name"] == MAIN);
        if let Some(main) = main {
            let main = &mut pod["spec"]["containers"][main];
            main["command"] = json!(["sateen", POD_COMMAND]);
            main["args"] = json!([self.job.name, id.group, id.instance.to_string()]);
        }
        pod
    }
}
