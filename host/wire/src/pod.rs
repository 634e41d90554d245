//! The interface of the agent, which is a pod's first process.

use std::rc::Rc;

use sateen_credentials::Credentials;
use sateen_model::Refusal;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{json, read_json};
use crate::outcome::{answer, call, data, lost};
use crate::sateen_capnp::pod;
use crate::transport::{Connection, Served, connect, connect_over};
use crate::{CallError, Listener, Tunnel};

/// Serves one connection to a pod's agent.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait PodService: 'static {
    type Call: DeserializeOwned;

    async fn ask(&self, call: Self::Call, data: &[u8]) -> Result<Vec<u8>, Refusal>;
}

/// Serves until the future is dropped, with a service from `connect` for each connection.
pub async fn serve_pod<S: PodService>(listener: Listener, connect: impl Fn() -> S + 'static) {
    let served = move |load| Served { service: Rc::new(connect()), load };
    listener.serve(move |load| capnp_rpc::new_client::<pod::Client, _>(served(load)).client).await;
}

impl<S: PodService> pod::Server for Served<S> {
    async fn ask(
        self: Rc<Self>,
        params: pod::AskParams,
        results: pod::AskResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.ask(read_json(params.get_json()?)?, params.get_data()?);
        let outcome = self.load.admit(call).await;
        self.load.queued(outcome.as_ref().map_or(0, Vec::len));
        answer(results, outcome, data)
    }
}

/// A connection to a pod's agent. Calls have no time limit of their own.
#[derive(Clone)]
pub struct PodStub {
    client: pod::Client,
    _connection: Rc<Connection>,
}

impl PodStub {
    pub async fn connect(address: &str, credentials: &Credentials) -> Result<Self, CallError> {
        let (client, _connection) = connect(address, credentials).await?;
        Ok(Self { client, _connection })
    }

    pub async fn over(tunnel: impl Tunnel, credentials: &Credentials) -> Result<Self, CallError> {
        let (client, _connection) = connect_over(tunnel, credentials).await?;
        Ok(Self { client, _connection })
    }

    pub async fn ask(&self, question: &impl Serialize, data: &[u8]) -> Result<Vec<u8>, CallError> {
        let mut request = self.client.ask_request();
        request.get().set_json(json(question).map_err(lost)?);
        request.get().set_data(data);
        call(request, |answer| Ok(answer.get_value()?.to_vec())).await
    }
}
