//! Where one run of a job is, and what its objects are called.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use sateen_job_folder::{Home, JobDir};
use sateen_model::{ContainerId, LaunchId, Resources};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::kubernetes::layout;
use crate::kubernetes::requests::Requests;

/// Short enough that a pod's name, which has two slugs, fits the 63 bytes of a host name.
const MAX_SLUG_BYTES: usize = 20;

/// One run on Kubernetes. Both the user's and the master's copy of the job's folder store it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Deployment {
    pub(super) job: String,
    /// The kubeconfig context. `None` if the job was started from within the cluster.
    pub(super) context: Option<String>,
    /// The API server's URL. Two kubeconfigs can have one name for different clusters.
    pub(super) server: String,
    pub(crate) namespace: String,
    /// The run's random id, so that no object of an earlier run is mistaken for this run's.
    pub(super) run: String,
    /// The StatefulSet's uid, once there is one.
    pub(super) owner: Option<String>,
    /// Whether every pod mounts the volume, and not the master's alone.
    pub(super) shares_volume: bool,
    pub(crate) sees_nodes: bool,
    /// The requests of other namespaces' pods at the start, by node. The master may not list them.
    pub(super) taken_elsewhere: BTreeMap<String, Resources>,
    /// The same for their other resources, such as GPUs.
    #[serde(default)]
    pub(super) devices_elsewhere: BTreeMap<String, Requests>,
    /// Whether the namespace admits only pods that meet the Pod Security level `restricted`.
    #[serde(default)]
    pub(super) is_restricted: bool,
    /// The `spec` of each group's pods, with the tolerations and defaults that admission adds.
    #[serde(default)]
    pub(super) admitted: BTreeMap<String, Value>,
}

/// Turns `name` into one that Kubernetes allows. Different names give different slugs.
pub(super) fn slug(name: &str) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' };
    let slug = String::from_iter(name.chars().map(plain));
    if slug == name && slug.len() <= MAX_SLUG_BYTES && !slug.ends_with('-') {
        return slug;
    }
    format!("{slug:.*}-{:06x}", MAX_SLUG_BYTES - 7, xxh3_64(name.as_bytes()) >> 40)
}

impl Deployment {
    pub(super) fn new(job: &str, context: Option<String>, namespace: &str) -> Self {
        let run = String::from_iter((0..5).map(|_| fastrand::digit(36)));
        Self { job: job.into(), context, namespace: namespace.into(), run, ..Self::default() }
    }

    /// The name of the StatefulSet, the service account, its role, and the Secret of every pod.
    pub(crate) fn name(&self) -> String {
        format!("sateen-{}", slug(&self.job))
    }

    /// The name of the cluster-scoped objects.
    pub(super) fn global_name(&self) -> String {
        format!("{}.{}", self.name(), self.namespace)
    }

    pub(super) fn master_token(&self) -> String {
        format!("{}.master", self.name())
    }

    pub(super) fn secrets(&self) -> String {
        format!("{}.secrets", self.name())
    }

    /// The name of the claim that is made for a job whose file names none.
    pub(super) fn own_claim(&self) -> String {
        format!("{}-{}", self.name(), self.run)
    }

    pub(super) fn master_pod(&self) -> String {
        format!("{}-0", self.name())
    }

    /// A launch's pod name. It is fixed, so the API server refuses a second pod for the launch.
    pub(super) fn pod(&self, LaunchId { id, launch }: &LaunchId) -> String {
        format!("{}{launch}", self.pod_prefix(id))
    }

    pub(super) fn pod_prefix(&self, id: &ContainerId) -> String {
        format!("{}-{}-{}-{}", slug(&self.job), slug(&id.group), id.instance, self.run)
    }

    /// `SATEEN_HOME` in the job's pods. It names the namespace, since two can claim one volume.
    pub(crate) fn home(&self) -> PathBuf {
        Path::new(layout::STATE).join(&self.namespace).join(slug(&self.job)).join(&self.run)
    }

    /// The job's folder in its pods.
    pub(crate) fn dir(&self) -> io::Result<JobDir> {
        Ok(Home::at(&self.home())?.dir_for(&self.job))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Later versions must find a running job's objects by these names.
    #[test]
    fn a_released_deployment_names_the_same_objects() {
        let fixture = Path::new("../../../tests/fixtures/released/deployment-1.json");
        let deployment: Deployment = sateen_job_folder::read_versioned(fixture).unwrap();
        let pod = deployment.pod(&LaunchId { id: ContainerId::new("servers", 1), launch: 5 });
        assert_eq!(pod, "my-job-ca07ca-servers-1-a3ks85");
        assert_eq!(deployment.global_name(), "sateen-my-job-ca07ca.default");
        assert_eq!(deployment.home(), Path::new("/volume/.sateen/default/my-job-ca07ca/a3ks8"));
        assert_eq!(deployment.taken_elsewhere["node1"].millicpus, 100);
    }

    #[test]
    fn every_name_of_a_job_or_group_gives_its_own_host_name() {
        let (long, longer) = ("x".repeat(62), "x".repeat(63));
        let names = ["clicks", "Clicks", "a_b", "a.b", "a-b", "a-", "7", &long, &longer];
        let pod = |name: &&str| {
            let which = LaunchId { id: ContainerId::new(name, 1023), launch: 9_999_999_999 };
            Deployment { run: "abcde".into(), ..Deployment::new(name, None, "") }.pod(&which)
        };
        let pods = BTreeSet::from_iter(names.iter().map(pod));
        assert_eq!(pods.len(), names.len());
        let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '-';
        assert!(pods.iter().all(|it| it.len() <= 63 && it.chars().all(is_plain)), "{pods:?}");
        assert!(names.iter().all(|it| !slug(it).ends_with('-')));
        assert_eq!(slug("clicks"), "clicks");
    }
}
