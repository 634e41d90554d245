//! Decodes calls for a [`MasterService`], and encodes its answers.

use std::rc::Rc;

use sateen_model::{Epoch, Refusal};

use crate::codec::{json, read_caller, read_json, read_path, write_welcome};
use crate::outcome::{answer, nothing, number, packed, text};
use crate::sateen_capnp::master;
use crate::transport::Served;
use crate::{Listener, MasterService};

/// Serves until the future is dropped, with a service from `connect` for each connection.
pub async fn serve_master<S: MasterService>(listener: Listener, connect: impl Fn() -> S + 'static) {
    let served = move |load| Served { service: Rc::new(connect()), load };
    listener
        .serve(move |load| capnp_rpc::new_client::<master::Client, _>(served(load)).client)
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
        params: master::ShardMapParams,
        results: master::ShardMapResults,
    ) -> capnp::Result<()> {
        let call = self.service.shard_map(Epoch(params.get()?.get_after()));
        answer(results, self.load.admit(call).await, packed)
    }

    async fn report(
        self: Rc<Self>,
        params: master::ReportParams,
        results: master::ReportResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let metrics = params
            .get_metrics()?
            .iter()
            .map(|metric| Ok((metric.get_name()?.to_string()?, metric.get_value())));
        let call =
            self.service.report(metrics.collect::<capnp::Result<_>>()?, params.get_durably());
        answer(results, self.load.admit(call).await, nothing)
    }

    async fn beat(
        self: Rc<Self>,
        params: master::BeatParams,
        results: master::BeatResults,
    ) -> capnp::Result<()> {
        answer(results, self.service.beat(read_caller(params.get()?.get_caller()?)?), nothing)
    }

    async fn store(
        self: Rc<Self>,
        _: master::StoreParams,
        results: master::StoreResults,
    ) -> capnp::Result<()> {
        answer(results, self.service.store(), |to, store| {
            to.init_done().set_store(capnp_rpc::new_client(self.beside(store)));
            Ok(())
        })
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
        answer(results, self.load.admit(self.service.tell(caller, notice)).await, nothing)
    }

    async fn keep_instances(
        self: Rc<Self>,
        params: master::KeepInstancesParams,
        results: master::KeepInstancesResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let (caller, why) = (read_caller(params.get_caller()?)?, params.get_why()?.to_string()?);
        let size = self.load.admit(self.service.keep_instances(caller, why)).await;
        answer(results, size.map(u64::from), number)
    }

    async fn save(
        self: Rc<Self>,
        params: master::SaveParams,
        results: master::SaveResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let folder = Some(params.get_folder()?).filter(|it| !it.is_empty()).map(read_path);
        let call =
            self.service.save(read_caller(params.get_caller()?)?, folder, params.get_request());
        answer(results, self.load.admit(call).await, text)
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
        let params = params.get()?;
        let call = self.service.command(params.get_request(), read_json(params.get_json()?)?);
        answer(results, self.load.admit(call).await, text)
    }
}
