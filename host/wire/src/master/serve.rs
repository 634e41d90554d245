//! Decodes calls for a [`MasterService`], and encodes its answers.

use std::rc::Rc;

use sateen_model::{Refusal, ServerId};

use crate::codec::{json, read_caller, read_json, write_map, write_welcome};
use crate::outcome::{answer, nothing, text};
use crate::sateen_capnp::master;
use crate::transport::Served;
use crate::{Listener, MasterService};

/// Serves until the future is dropped.
pub async fn serve_master(listener: Listener, service: Rc<impl MasterService>) {
    listener
        .serve(move |load| {
            capnp_rpc::new_client::<master::Client, _>(Served { service: service.clone(), load })
                .client
        })
        .await;
}

impl<S: MasterService> master::Server for Served<S> {
    async fn join(
        self: Rc<Self>,
        params: master::JoinParams,
        results: master::JoinResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let group = params.get_group()?.to_str()?;
        let call = self.service.join((!group.is_empty()).then_some((group, params.get_instance())));
        answer(results, self.load.admit(call).await, |to, welcome| {
            write_welcome(to.init_done(), &welcome)
        })
    }

    async fn shard_map(
        self: Rc<Self>,
        _: master::ShardMapParams,
        results: master::ShardMapResults,
    ) -> capnp::Result<()> {
        answer(results, self.load.admit(self.service.shard_map()).await, |to, map| {
            write_map(to.init_done(), &map)
        })
    }

    async fn report(
        self: Rc<Self>,
        params: master::ReportParams,
        results: master::ReportResults,
    ) -> capnp::Result<()> {
        let metrics = params
            .get()?
            .get_metrics()?
            .iter()
            .map(|metric| Ok((metric.get_name()?.to_string()?, metric.get_value())));
        answer(results, self.service.report(metrics.collect::<capnp::Result<_>>()?), nothing)
    }

    async fn publish(
        self: Rc<Self>,
        params: master::PublishParams,
        results: master::PublishResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let address = params.get_address()?.to_string()?;
        answer(results, self.service.publish(ServerId(params.get_server()), address), nothing)
    }

    async fn status(
        self: Rc<Self>,
        _: master::StatusParams,
        results: master::StatusResults,
    ) -> capnp::Result<()> {
        answer(results, self.load.admit(self.service.status()).await, text)
    }

    async fn tell(
        self: Rc<Self>,
        params: master::TellParams,
        results: master::TellResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let (caller, notice) = (read_caller(params.get_caller()?)?, read_json(params.get_json()?)?);
        answer(results, self.service.tell(caller, notice), nothing)
    }

    async fn listen(
        self: Rc<Self>,
        params: master::ListenParams,
        results: master::ListenResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let (caller, seen) = (read_caller(params.get_caller()?)?, read_json(params.get_json()?)?);
        let news = self.load.admit(self.service.listen(caller, seen)).await;
        answer(results, news, |to, news| text(to, json(&news)?))
    }

    async fn command(
        self: Rc<Self>,
        params: master::CommandParams,
        results: master::CommandResults,
    ) -> capnp::Result<()> {
        if !self.load.commands {
            let refusal = Refusal::Fenced("a command needs the master's token".into());
            return answer(results, Err(refusal), text);
        }
        let call = self.service.command(read_json(params.get()?.get_json()?)?);
        answer(results, self.load.admit(call).await, text)
    }
}
