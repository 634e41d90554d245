//! What a job file says of Kubernetes. docs/kubernetes.md explains each key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Where pods mount the job's volume. A path below it never means one on the user's machine.
pub const VOLUME: &str = "/volume";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kubernetes {
    pub image: String,
    /// The images of the groups that do not use `image`.
    pub images: BTreeMap<String, String>,
    /// The context and the namespace. `None` leaves either to the kubeconfig.
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// The name of a PersistentVolumeClaim. Without one, a claim is made for the job.
    pub volume: Option<String>,
    /// The bytes that such a claim asks for. `None` leaves that to the default.
    #[serde(default)]
    pub volume_size: Option<u64>,
    /// Whether the job does without any volume.
    #[serde(default)]
    pub is_volatile: bool,
    /// The paths to upload, within the job's folder. `None` stands for all that is not hidden.
    pub upload: Option<Vec<PathBuf>>,
    /// A template for every pod, and one for the pods of each group.
    pub pod: Option<Value>,
    pub pods: BTreeMap<String, Value>,
}
