//! A client of the API server. Objects are plain JSON, since a template can put anything in them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;
use std::{env, io};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GetParams, GroupVersionKind, ListParams, Patch,
    PatchParams, PostParams,
};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::core::Request;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Client, Config};
use sateen_wire::Tunnel;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::timeout;

const CALL_LIMIT: Duration = Duration::from_secs(30);
/// The most attempts at a call whose connection breaks, as a pooled one can at any moment.
const ATTEMPTS: u32 = 3;
const PAGE: u32 = 500;

/// A failed call. The message says what to do, where that is known.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    /// The HTTP status of a refusal.
    pub(super) code: Option<u16>,
    pub(super) message: String,
}

pub(super) type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub(super) const BAD_REQUEST: u16 = 400;
    const UNAUTHORIZED: u16 = 401;
    pub(super) const FORBIDDEN: u16 = 403;
    pub(super) const NOT_FOUND: u16 = 404;
    pub(super) const EXISTS: u16 = 409;
    pub(super) const INVALID: u16 = 422;

    pub(super) fn other(message: impl ToString) -> Self {
        Self { code: None, message: message.to_string() }
    }

    /// An error that the user has to fix.
    pub(super) fn refusal(message: String) -> Self {
        Self { code: Some(Self::BAD_REQUEST), message }
    }

    /// Whether the same call would fail again.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.code, Some(400..=428))
    }

    pub(super) fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Kind {
    pub(super) group: &'static str,
    pub(super) name: &'static str,
    pub(super) is_namespaced: bool,
}

impl Kind {
    const RBAC: &str = "rbac.authorization.k8s.io";
    pub(super) const POD: Self = Self::within("", "Pod");
    pub(super) const SECRET: Self = Self::within("", "Secret");
    pub(super) const ACCOUNT: Self = Self::within("", "ServiceAccount");
    pub(super) const CLAIM: Self = Self::within("", "PersistentVolumeClaim");
    pub(super) const STATEFUL_SET: Self = Self::within("apps", "StatefulSet");
    pub(super) const ROLE: Self = Self::within(Self::RBAC, "Role");
    pub(super) const ROLE_BINDING: Self = Self::within(Self::RBAC, "RoleBinding");
    pub(super) const CLUSTER_ROLE: Self = Self::global(Self::RBAC, "ClusterRole");
    pub(super) const CLUSTER_ROLE_BINDING: Self = Self::global(Self::RBAC, "ClusterRoleBinding");
    pub(super) const NODE: Self = Self::global("", "Node");
    pub(super) const NAMESPACE: Self = Self::global("", "Namespace");
    pub(super) const POD_ANYWHERE: Self = Self::global("", "Pod");
    const REVIEW: Self = Self::global("authorization.k8s.io", "SelfSubjectAccessReview");

    const fn within(group: &'static str, name: &'static str) -> Self {
        Self { group, name, is_namespaced: true }
    }

    const fn global(group: &'static str, name: &'static str) -> Self {
        Self { group, name, is_namespaced: false }
    }

    pub(super) fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.group, "v1", self.name))
    }

    /// An object of this kind, with `fields`.
    pub(super) fn object(self, mut fields: Value) -> Value {
        (fields["apiVersion"], fields["kind"]) =
            (self.resource().api_version.into(), self.name.into());
        fields
    }
}

#[derive(Clone)]
pub(super) struct Api {
    client: Client,
    /// A separate pool for port forwarding. The API server silently closes a connection on which it
    /// could not forward a port, and no other call should then reuse that connection.
    tunnels: Client,
    pub(super) server: String,
    pub(super) namespace: String,
}

impl Api {
    /// Finds the cluster as kubectl does. Also returns the kubeconfig context that it used, if any.
    pub(super) async fn find(
        context: Option<&str>,
        namespace: Option<&str>,
    ) -> Result<(Self, Option<String>)> {
        let missing = |why: &dyn std::error::Error| {
            Error::refusal(format!(
                "there is no Kubernetes cluster to use: {}; set KUBECONFIG to a kubeconfig, or put one at \
                 ~/.kube/config, so that `kubectl get pods` works",
                with_causes(why)
            ))
        };
        let (config, context) = match read_kubeconfig().map_err(|it| missing(&it))? {
            Some(file) => {
                let context = context.map(str::to_owned).or(file.current_context.clone());
                let options = KubeConfigOptions { context: context.clone(), ..Default::default() };
                (
                    Config::from_custom_kubeconfig(file, &options)
                        .await
                        .map_err(|it| missing(&it))?,
                    context,
                )
            }
            // A pod's own cluster is meant only if nothing names another.
            None => {
                let is_named = context.is_some() || kubeconfig_variable().is_some();
                let absent = kubeconfig_variable().unwrap_or("~/.kube/config".into());
                let absent = format!("there is no file {}", absent.display());
                let own = Config::incluster().ok().filter(|_| !is_named);
                (own.ok_or_else(|| missing(&io::Error::other(absent)))?, None)
            }
        };
        let namespace = namespace.unwrap_or(&config.default_namespace).to_owned();
        Ok((Self::new(config, namespace)?, context))
    }

    pub(super) fn in_cluster(namespace: &str) -> Result<Self> {
        Self::new(
            Config::incluster().map_err(|it| Error::other(with_causes(&it)))?,
            namespace.into(),
        )
    }

    fn new(config: Config, namespace: String) -> Result<Self> {
        let server = config.cluster_url.to_string();
        let client = || {
            Client::try_from(config.clone()).map_err(|it| {
                Error::refusal(format!("the kubeconfig cannot be used: {}", with_causes(&it)))
            })
        };
        Ok(Self { client: client()?, tunnels: client()?, server, namespace })
    }

    fn of(&self, kind: Kind) -> kube::Api<DynamicObject> {
        match kind.is_namespaced {
            true => {
                kube::Api::namespaced_with(self.client.clone(), &self.namespace, &kind.resource())
            }
            false => kube::Api::all_with(self.client.clone(), &kind.resource()),
        }
    }

    async fn limited<T>(
        &self,
        attempts: u32,
        call: impl AsyncFn() -> kube::Result<T>,
    ) -> Result<T> {
        let call = async {
            for _ in 1..attempts {
                match call().await {
                    Err(kube::Error::Service(_) | kube::Error::HyperError(_)) => {}
                    outcome => return outcome,
                }
            }
            call().await
        };
        let unreachable = |why: String| {
            Error::other(format!(
                "cannot reach the Kubernetes API server at {}: {why}",
                self.server
            ))
        };
        match timeout(CALL_LIMIT, call).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) if status.code == Error::UNAUTHORIZED => Err(Error {
                code: Some(status.code),
                message: format!(
                    "{} does not accept the kubeconfig's credentials; log in again",
                    self.server
                ),
            }),
            // A conflict, as when two pods draw on one quota at once, is worth another try.
            Ok(Err(kube::Error::Api(status)))
                if status.code == Error::EXISTS && !status.is_already_exists() =>
            {
                Err(Error::other(status.message))
            }
            Ok(Err(kube::Error::Api(status))) => {
                Err(Error { code: Some(status.code), message: status.message })
            }
            Ok(Err(error)) => Err(unreachable(with_causes(&error))),
            Err(_) => Err(unreachable(format!("no answer within {CALL_LIMIT:?}"))),
        }
    }

    async fn send(&self, kind: Kind, build: impl FnOnce(Request) -> Built) -> Result<Value> {
        let request = build(Request::new(self.of(kind).resource_url())).map_err(Error::other)?;
        // A repeated create would report a name clash. All other calls are safe to repeat.
        let creates = request.method() == http::Method::POST && kind != Kind::REVIEW;
        let attempts = if creates { 1 } else { ATTEMPTS };
        self.limited(attempts, async || self.client.request(request.clone()).await).await
    }

    pub(super) async fn get(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        found(self.send(kind, |it| it.get(name, &GetParams::default())).await)
    }

    pub(super) async fn list(&self, kind: Kind, labels: &str) -> Result<Vec<Value>> {
        let (mut all, mut params) = (Vec::new(), ListParams::default().labels(labels).limit(PAGE));
        loop {
            let mut page = self.send(kind, |it| it.list(&params)).await?;
            all.extend(page["items"].as_array_mut().map(std::mem::take).unwrap_or_default());
            match page["metadata"]["continue"].as_str().filter(|it| !it.is_empty()) {
                Some(next) => params = params.continue_token(next),
                None => return Ok(all),
            }
        }
    }

    pub(super) async fn create(&self, kind: Kind, object: &Value) -> Result<Value> {
        self.send(kind, |it| it.create(&PostParams::default(), object.to_string().into())).await
    }

    /// Creates `object` as a dry run, which also fails on a field unknown to the API server. Returns
    /// the object as admission has changed it.
    pub(super) async fn try_out(&self, kind: Kind, object: &Value) -> Result<Value> {
        let build = |request: Request| {
            let params = PostParams { dry_run: true, ..PostParams::default() };
            let mut request = request.create(&params, object.to_string().into())?;
            if let Ok(strict) = format!("{}&fieldValidation=Strict", request.uri()).parse() {
                *request.uri_mut() = strict;
            }
            Ok(request)
        };
        self.send(kind, build).await
    }

    pub(super) async fn patch(&self, kind: Kind, name: &str, patch: &Value) -> Result {
        self.send(kind, |it| it.patch(name, &PatchParams::default(), &Patch::Merge(patch)))
            .await
            .map(drop)
    }

    /// Deletes an object, which may be gone already. `grace` is a pod's grace period in seconds.
    /// With 0, the API server forgets the pod before it has ended.
    pub(super) async fn delete(&self, kind: Kind, name: &str, grace: Option<u32>) -> Result {
        let params = DeleteParams { grace_period_seconds: grace, ..DeleteParams::background() };
        found(self.send(kind, |it| it.delete(name, &params)).await).map(drop)
    }

    /// Whether the user has a permission. `verb` can include a subresource: `get portforward`.
    pub(super) async fn may(&self, verb: &str, kind: Kind) -> Result<bool> {
        let (verb, part) = verb.split_once(' ').unwrap_or((verb, ""));
        let review = Kind::REVIEW.object(json!({"spec": {"resourceAttributes": {
            "verb": verb, "group": kind.group, "resource": kind.resource().plural, "subresource": part,
            "namespace": kind.is_namespaced.then_some(&self.namespace),
        }}}));
        Ok(self.create(Kind::REVIEW, &review).await?["status"]["allowed"] == true)
    }

    pub(super) async fn tunnel(&self, pod: &str, port: u16) -> Result<impl Tunnel + use<>> {
        let pods = kube::Api::<Pod>::namespaced(self.tunnels.clone(), &self.namespace);
        let mut forwarder =
            self.limited(ATTEMPTS, async || pods.portforward(pod, &[port]).await).await?;
        let stream = forwarder
            .take_stream(port)
            .ok_or_else(|| Error::other("the port was not forwarded"))?;
        // The forwarder fails if its error receiver is dropped, so that is kept until it ends.
        let failure = forwarder.take_error(port);
        tokio::spawn(async move { drop((forwarder.join().await, failure)) });
        Ok(stream)
    }

    /// Keeps `cache` current for ever. Backs off after an error, and relists when the watch
    /// expires.
    pub(super) async fn watch<T: From<Value>>(self, kind: Kind, cache: Rc<Cache<T>>) {
        let mut events = pin!(watcher(self.of(kind), watcher::Config::default()).default_backoff());
        let read = |object: DynamicObject| {
            let name = object.metadata.name.clone().unwrap_or_default();
            (name, Rc::new(T::from(serde_json::to_value(object).unwrap_or_default())))
        };
        let mut listed = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(object)) => listed.extend([read(object)]),
                Ok(watcher::Event::InitDone) => {
                    cache.objects.replace(std::mem::take(&mut listed));
                    cache.is_listed.set(true);
                }
                Ok(watcher::Event::Apply(object)) => {
                    cache.objects.borrow_mut().extend([read(object)])
                }
                Ok(watcher::Event::Delete(object)) => {
                    _ = cache.objects.borrow_mut().remove(&read(object).0)
                }
                Err(error) => tracing::warn!("cannot watch {}: {error}", kind.resource().plural),
            }
            cache.changed.notify_waiters();
        }
    }
}

fn kubeconfig_variable() -> Option<OsString> {
    env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty())
}

/// Merges the files of `KUBECONFIG`, or else reads the default one. As kubectl does, it skips those
/// that do not exist, and fails on any that is broken.
fn read_kubeconfig() -> std::result::Result<Option<Kubeconfig>, KubeconfigError> {
    let paths = match kubeconfig_variable() {
        Some(paths) => Vec::from_iter(env::split_paths(&paths)),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    let files = paths.iter().filter(|path| path.try_exists().unwrap_or(true));
    files.map(Kubeconfig::read_from).try_fold(None, |merged: Option<Kubeconfig>, file| {
        merged.unwrap_or_default().merge(file?).map(Some)
    })
}

type Built = std::result::Result<http::Request<Vec<u8>>, kube::core::request::Error>;

fn found(answer: Result<Value>) -> Result<Option<Value>> {
    answer.map(Some).or_else(|error| if error.is(Error::NOT_FOUND) { Ok(None) } else { Err(error) })
}

fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |it| it.source()).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |all, it| if all.contains(&it) { all } else { format!("{all}: {it}") },
    )
}

/// The objects that a watch has seen, by name. They can lag behind the API server.
pub(super) struct Cache<T> {
    objects: RefCell<BTreeMap<String, Rc<T>>>,
    is_listed: Cell<bool>,
    pub(super) changed: Notify,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { objects: RefCell::default(), is_listed: Cell::new(false), changed: Notify::new() }
    }
}

impl<T> Cache<T> {
    pub(super) async fn listed(&self) {
        while !self.is_listed.get() {
            self.changed.notified().await;
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<Rc<T>> {
        self.objects.borrow().get(name).cloned()
    }

    pub(super) fn names_from(&self, prefix: &str) -> Vec<String> {
        let objects = self.objects.borrow();
        objects
            .range(prefix.to_owned()..)
            .map(|it| it.0)
            .take_while(|it| it.starts_with(prefix))
            .cloned()
            .collect()
    }

    pub(super) fn all(&self) -> Vec<Rc<T>> {
        self.objects.borrow().values().cloned().collect()
    }
}

/// The items of a JSON array, or none if the value is not an array.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

/// The text of a JSON string, or "" if the value is not a string.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests;
