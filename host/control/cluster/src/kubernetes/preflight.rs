//! Everything that can be learned from a cluster before a job changes it.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use sateen_spec::{Job, MASTER};

use super::Deployment;
use super::api::{Api, Error, Kind, Result, items};
use super::manifests::{Manifests, NODE_VERBS, POD_VERBS};
use super::pods::{self, Pod};

/// The user needs these permissions, and also the master's, since one can grant only what one has.
const RIGHTS: [(&str, Kind); 11] = [
    ("create", Kind::STATEFUL_SET),
    ("get", Kind::STATEFUL_SET),
    ("patch", Kind::STATEFUL_SET),
    ("delete", Kind::STATEFUL_SET),
    ("create", Kind::ACCOUNT),
    ("create", Kind::ROLE),
    ("create", Kind::ROLE_BINDING),
    ("create", Kind::SECRET),
    ("patch", Kind::SECRET),
    // Which of the two a WebSocket needs depends on the cluster's version.
    ("get portforward", Kind::POD),
    ("create portforward", Kind::POD),
];
/// Without these permissions the job still runs, and the scheduler places its pods alone.
const RIGHTS_FOR_NODES: [(&str, Kind); 3] = [
    ("create", Kind::CLUSTER_ROLE),
    ("delete", Kind::CLUSTER_ROLE),
    ("create", Kind::CLUSTER_ROLE_BINDING),
];

/// Checks that the cluster will accept the job, and records what it allows in `deployment`.
pub(super) async fn survey(api: &Api, job: &Job, deployment: &mut Deployment) -> Result {
    let namespace = &api.namespace;
    let absent = || {
        Error::refusal(format!(
            "the cluster has no namespace `{namespace}`; create it with `kubectl create namespace {namespace}`, \
             or set `cluster.namespace`"
        ))
    };
    match api.get(Kind::NAMESPACE, namespace).await {
        Ok(None) => return Err(absent()),
        Err(error) if !error.is(Error::FORBIDDEN) => return Err(error),
        _ => {}
    }
    let claim = job.kubernetes.as_ref().and_then(|it| it.volume.as_ref());
    let rights = RIGHTS.into_iter().chain(POD_VERBS.map(|verb| (verb, Kind::POD)));
    let missing = lacking(api, rights.chain(claim.map(|_| ("get", Kind::CLAIM)))).await?;
    if !missing.is_empty() {
        return Err(Error::refusal(format!(
            "in the namespace `{namespace}` you may not {}; ask the cluster's administrator for these rights, \
             which the role `admin` has, or set `cluster.namespace`",
            missing.join(", ")
        )));
    }
    check_name(api, deployment).await?;
    if let Some(name) = claim {
        let claim = api.get(Kind::CLAIM, name).await?.ok_or_else(|| {
            Error::refusal(format!(
                "the namespace `{namespace}` has no PersistentVolumeClaim `{name}`; create it, or change `cluster.volume`"
            ))
        })?;
        deployment.shares_volume =
            items(&claim["spec"]["accessModes"]).any(|it| it == "ReadWriteMany");
    }
    let rights = RIGHTS_FOR_NODES.into_iter().chain(NODE_VERBS.map(|verb| (verb, Kind::NODE)));
    deployment.sees_nodes = lacking(api, rights).await?.is_empty();
    if deployment.sees_nodes && api.may("list", Kind::POD_ANYWHERE).await? {
        let all = api.list(Kind::POD_ANYWHERE, "").await?.into_iter();
        let others = Vec::from_iter(
            all.filter(|it| it["metadata"]["namespace"] != **namespace).map(Pod::from),
        );
        let mut taken = BTreeMap::new();
        pods::add_requests(&mut taken, others.iter());
        for (node, mut requests) in taken {
            deployment.taken_elsewhere.insert(node.clone(), requests.resources());
            requests.0.retain(|name, _| name != "cpu" && name != "memory");
            deployment.devices_elsewhere.insert(node, requests);
        }
    }
    check_own_claim(api, &Manifests { job, deployment }).await?;
    match try_out_pods(api, job, deployment).await {
        // Pods run as their image's user wherever they may, since its files can need that.
        Err(error) if error.message.contains("violates PodSecurity") => {
            deployment.is_restricted = true;
            try_out_pods(api, job, deployment).await
        }
        outcome => outcome,
    }
}

/// Checks that a job whose file names no claim can have one of the default storage class.
async fn check_own_claim(api: &Api, manifests: &Manifests<'_>) -> Result {
    let Some((kind, claim)) = manifests.own_claim() else { return Ok(()) };
    let why = match api.try_out(kind, &claim).await {
        Ok(admitted) if admitted["spec"]["storageClassName"].is_string() => return Ok(()),
        Ok(_) => "the cluster has no default storage class".into(),
        Err(error) if error.is_refusal() => error.message,
        Err(error) => return Err(error),
    };
    Err(Error::refusal(format!(
        "the job needs a volume, and none can be made: {why}. Name a claim as `cluster.volume`, or set that to \"none\", \
         and lose the job and its checkpoints with the master's pod"
    )))
}

/// The `rights` that the user lacks, each written like "create pods".
async fn lacking(api: &Api, rights: impl Iterator<Item = (&str, Kind)>) -> Result<Vec<String>> {
    let ask = async |(verb, kind): (&str, Kind)| {
        let right = match verb.split_once(' ') {
            Some((verb, part)) => format!("{verb} {}/{part}", kind.resource().plural),
            None => format!("{verb} {}", kind.resource().plural),
        };
        Ok((!api.may(verb, kind).await?).then_some(right))
    };
    Ok(try_join_all(rights.map(ask)).await?.into_iter().flatten().collect())
}

/// Has the API server check a pod of each group, and records how it would admit them.
async fn try_out_pods(api: &Api, job: &Job, deployment: &mut Deployment) -> Result {
    let manifests = Manifests { job, deployment };
    let samples = manifests.samples().chain([(MASTER.to_owned(), manifests.master_sample())]);
    for (group, pod) in Vec::from_iter(samples) {
        match api.try_out(Kind::POD, &pod).await {
            Ok(mut admitted) => _ = deployment.admitted.insert(group, admitted["spec"].take()),
            // The quota may have room by the time that the group starts.
            Err(error) if group != MASTER && error.message.contains("exceeded quota") => {}
            Err(error) if error.is_refusal() => {
                return Err(Error::refusal(format!(
                    "the cluster refuses the pods of `{group}`: {error}; `cluster.pod` and `cluster.pods.{group}` can change them"
                )));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub(super) async fn check_name(api: &Api, deployment: &Deployment) -> Result {
    let namespace = &api.namespace;
    let name = deployment.name();
    if api.get(Kind::STATEFUL_SET, &name).await?.is_some() {
        return Err(Error::refusal(format!(
            "the namespace `{namespace}` has a job of this name from elsewhere; choose another, or end it with \
             `kubectl delete statefulset {name} --namespace {namespace}`"
        )));
    }
    Ok(())
}
