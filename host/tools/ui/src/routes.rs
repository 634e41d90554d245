//! The HTTP routes.

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Request, StatusCode};
use sateen_model::{Change, Command, ContainerId, Error, Role, Swap, printable};
use sateen_sandbox::Plugin;
use sateen_spec::is_name;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::access::{Access, query};
use crate::answer::{Answer, Refused, Result, content, json};
use crate::watch::Watch;
use crate::{REQUEST_LIMIT, assets, metrics};

const MAX_BODY_BYTES: usize = 1 << 20;
/// How much of a log's end is served.
const LOG_BYTES: u64 = 64 << 10;
const SHADOW_TIME: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScaleRequest {
    group: String,
    instances: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SwapRequest {
    name: String,
    plugin: String,
    #[serde(default)]
    params: BTreeMap<String, Value>,
    #[serde(default)]
    shadow: bool,
}

pub(crate) struct Routes {
    pub(crate) access: Access,
    pub(crate) watch: Watch,
}

impl Routes {
    pub(crate) async fn answer(&self, request: Request<Incoming>) -> Answer {
        let (head, body) = request.into_parts();
        match assets::find(head.uri.path()).filter(|_| head.method.is_safe()) {
            Some(file) => file,
            None => self.route(&head, body).await.unwrap_or_else(Answer::from),
        }
    }

    async fn route(&self, head: &Parts, body: Incoming) -> Result {
        self.access.check(head)?;
        let (run, path) = (self.watch.run().await?, head.uri.path());
        let command = async |command| json(&json!({"result": run.handle.command(&command).await?}));
        match (head.method.as_str(), path) {
            ("GET", "/api/status") => json(&run.handle.site.status().await?),
            ("GET", "/api/events") => {
                let after = query(head, "after").map(|it| it.parse()).transpose();
                let after = after.map_err(|_| Error::bad_input("`after` is an event's number"))?;
                json(&run.events_after(after).await?)
            }
            ("GET", "/metrics") => Ok(content(
                metrics::CONTENT_TYPE,
                metrics::render(&run.handle.site.status().await?)?,
            )),
            ("POST", "/api/scale") => {
                let ScaleRequest { group, instances } = read(body).await?;
                command(Command::Change { change: Change::Scale { group, instances }, limit: None })
                    .await
            }
            ("POST", "/api/swap") => {
                let SwapRequest { name, plugin, params, shadow } = read(body).await?;
                let params = params.into_iter().map(|(key, value)| (key, typed(&value))).collect();
                let (folder, shadow) =
                    (env::current_dir().map_err(Error::from)?, shadow.then_some(SHADOW_TIME));
                command(Command::Swap(Swap { name, plugin, folder, params, step: None, shadow }))
                    .await
            }
            // The `/page` routes are private to the page, and change with it.
            ("GET", "/page/curves") => {
                json(&run.curves(&query(head, "metric").unwrap_or_default()).await?)
            }
            ("GET", "/page/log") => {
                let mut lines = run.handle.last_lines(&container(head)?, LOG_BYTES).await?;
                lines.iter_mut().for_each(|line| line.text = printable(&line.text).into());
                json(&lines)
            }
            ("GET", "/page/bundled") => {
                let names = |role: Role| (role.name(), Vec::from_iter(Plugin::bundled_names(role)));
                json(&BTreeMap::from(Role::ALL.map(names)))
            }
            (method, "/api/status" | "/api/events" | "/metrics" | "/api/scale" | "/api/swap") => {
                Err(Refused(
                    StatusCode::METHOD_NOT_ALLOWED,
                    format!("{path} does not take {method}"),
                ))
            }
            _ => Err(Refused(StatusCode::NOT_FOUND, format!("there is no route {path}"))),
        }
    }
}

fn container(head: &Parts) -> Result<ContainerId> {
    let group = query(head, "group").filter(|it| is_name(it));
    let id = group.zip(query(head, "instance").and_then(|it| it.parse().ok()));
    let (group, instance) =
        id.ok_or_else(|| Error::bad_input("give a `group` and an `instance`"))?;
    Ok(ContainerId::new(&group, instance))
}

async fn read<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    let late = |_| {
        Refused(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not come within {REQUEST_LIMIT:?}"),
        )
    };
    let bytes = match timeout(REQUEST_LIMIT, Limited::new(body, MAX_BODY_BYTES).collect())
        .await
        .map_err(late)?
    {
        Err(error) if error.is::<LengthLimitError>() => {
            let why = format!("a body can have {MAX_BODY_BYTES} bytes");
            return Err(Refused(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        body => body.map_err(Error::bad_input)?.to_bytes(),
    };
    Ok(serde_json::from_slice(&bytes)
        .map_err(|why| Error::bad_input(format!("the body's JSON is wrong: {why}")))?)
}

/// A value as it would be typed after `--param KEY=`.
fn typed(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Object(entries) => {
            let entries = entries.iter().map(|(key, value)| format!("{} = {value}", json!(key)));
            format!("{{{}}}", Vec::from_iter(entries).join(", "))
        }
        other => other.to_string(),
    }
}
