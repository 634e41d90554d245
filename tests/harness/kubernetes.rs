//! The cluster that `.ci/kubernetes` provides.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::{env, fs, thread};

use serde_json::{Value, json};

use super::{Outcome, Site, eventually};

/// A line for a job file, after [`Site::add_volume`].
pub(crate) const VOLUME: &str = "cluster.volume = 'state'\n";

/// Where a test can listen for pods.
fn testbed_address() -> String {
    env::var("TESTBED_ADDRESS").expect("run this test with .ci/kubernetes")
}

impl Site {
    /// Its jobs run in a namespace of their own.
    pub(crate) fn on_kubernetes() -> Self {
        // Or kubectl would reach whichever cluster the user has.
        testbed_address();
        let (mut site, namespace) = (Self::new(), format!("test-{:08x}", fastrand::u32(..)));
        site.namespace = Some(namespace.clone());
        site.kubectl(&format!("create namespace {namespace}")).succeeds();
        eventually("its account", || {
            site.kubectl("get serviceaccount default").code.filter(|&it| it == 0)
        });
        site
    }

    pub(crate) fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap()
    }

    /// Pods get the folder of gates from this machine.
    pub(super) fn cluster_settings(&self, others: &str) -> String {
        let Some(namespace) = &self.namespace else {
            return if self.is_on_slurm { "cluster.kind = 'slurm'\n" } else { "" }.into();
        };
        let volume = if others.contains("cluster.volume") { "" } else { "cluster.volume = 'none'" };
        format!(
            "{volume}
            cluster.kind = 'kubernetes'
            cluster.image = 'sateen:test'
            cluster.namespace = '{namespace}'
            cluster.pod.spec.volumes = [{{ name = 'gates', hostPath.path = '{}' }}]
            cluster.pod.spec.containers = [{{ env = [{{ name = 'GATES', value = '/gates' }}], volumeMounts = [{{ name = 'gates', mountPath = '/gates' }}] }}]\n",
            self.path("gates").display()
        )
    }

    pub(crate) fn kubectl_command(&self, line: &str) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["--namespace", self.namespace()]).args(line.split_whitespace());
        kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        kubectl
    }

    pub(crate) fn kubectl(&self, line: &str) -> Outcome {
        Outcome::of(self.kubectl_command(line).spawn().unwrap())
    }

    /// `line` reads the object from its standard input.
    pub(crate) fn kubectl_with(&self, line: &str, object: &Value) -> Outcome {
        let mut kubectl = self.kubectl_command(line).spawn().unwrap();
        kubectl.stdin.take().unwrap().write_all(object.to_string().as_bytes()).unwrap();
        Outcome::of(kubectl)
    }

    /// A claim with this access mode, whose files are in the site's `.volume`.
    pub(crate) fn add_volume(&self, mode: &str) {
        let (name, path, size) =
            (self.namespace(), self.path(".volume"), json!({"storage": "1Gi"}));
        fs::create_dir(&path).unwrap();
        let volume = json!({"accessModes": [mode], "capacity": size, "hostPath": {"path": path}, "claimRef": {"namespace": name, "name": "state"}});
        let claim = json!({"accessModes": [mode], "resources": {"requests": size}, "volumeName": name, "storageClassName": ""});
        for (kind, name, spec) in
            [("PersistentVolume", name, volume), ("PersistentVolumeClaim", "state", claim)]
        {
            let object =
                json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
            self.kubectl_with("create -f -", &object).succeeds();
        }
    }

    /// Those with these labels.
    pub(crate) fn pods(&self, labels: &str) -> Vec<Value> {
        let list = self.kubectl(&format!("get pods --output=json --selector={labels}")).succeeds();
        serde_json::from_value(serde_json::from_str::<Value>(&list).unwrap()["items"].take())
            .unwrap()
    }

    /// The pod of `GROUP/ID`, once it runs.
    pub(crate) fn pod(&self, container: &str) -> Value {
        let (group, id) = container.split_once('/').unwrap();
        let runs = |it: &Value| {
            it["status"]["phase"] == "Running" && it["metadata"]["deletionTimestamp"].is_null()
        };
        eventually(container, || {
            self.pods(&format!("sateen/group={group},sateen/instance={id}")).into_iter().find(runs)
        })
    }

    pub(crate) fn pod_name(&self, container: &str) -> String {
        self.pod(container)["metadata"]["name"].as_str().unwrap().into()
    }

    pub(crate) fn delete_by_force(&self, container: &str) {
        self.kubectl(&format!("delete pod {} --force --grace-period=0", self.pod_name(container)))
            .succeeds();
    }

    /// As draining its node would.
    pub(crate) fn evict(&self, container: &str) {
        let (namespace, name) = (self.namespace(), self.pod_name(container));
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        let line = format!("create --raw /api/v1/namespaces/{namespace}/pods/{name}/eviction -f -");
        self.kubectl_with(&line, &eviction).succeeds();
    }
}

/// Passes pods' connections on to a server of the testbed, unless it is cut.
pub(crate) struct Relay {
    pub(crate) host: String,
    pub(crate) port: u16,
    /// `None` while it is cut.
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Relay {
    pub(crate) fn to_api_server() -> Self {
        Self::to(format!("{}:6443", testbed_address()))
    }

    pub(crate) fn to(server: String) -> Self {
        let (host, open) = (testbed_address(), Arc::new(Mutex::new(Some(Vec::new()))));
        let listener = TcpListener::bind((&*host, 0)).unwrap();
        let relay = Self { host, port: listener.local_addr().unwrap().port(), open: open.clone() };
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let Some(open) = &mut *open.lock().unwrap() else { continue };
                let server = TcpStream::connect(&server).unwrap();
                for (from, to) in [(&caller, &server), (&server, &caller)] {
                    let [mut from, mut to] = [from, to].map(|it| it.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    thread::spawn(move || {
                        (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                    });
                }
                open.push(caller);
            }
        });
        relay
    }

    pub(crate) fn while_cut(&self, meanwhile: impl FnOnce()) {
        let open = self.open.lock().unwrap().take();
        open.iter().flatten().for_each(|it| _ = it.shutdown(Shutdown::Both));
        meanwhile();
        *self.open.lock().unwrap() = Some(Vec::new());
    }
}
