//! Decodes calls for a [`ServerService`], and encodes its answers.

use std::rc::Rc;

use sateen_model::{Append, Epoch, ServerId};

use super::Call;
use crate::codec::{pack, read_json, read_parcel, read_path, read_stamp, unpack};
use crate::outcome::{answer, data, nothing, number, packed, text};
use crate::sateen_capnp::{frozen, hold, server};
use crate::transport::Served;
use crate::{FrozenService, HoldService, Listener, ServerService};

/// Serves until the future is dropped.
pub async fn serve_server(listener: Listener, service: Rc<impl ServerService>) {
    listener
        .serve(move |load| {
            capnp_rpc::new_client::<server::Client, _>(Served { service: service.clone(), load })
                .client
        })
        .await;
}

impl<S: ServerService> server::Server for Served<S> {
    async fn ask(
        self: Rc<Self>,
        params: server::AskParams,
        results: server::AskResults,
    ) -> capnp::Result<()> {
        let (call, server) = (unpack(params.get()?.get_call()?)?, &self.service);
        let carry_out = async {
            Ok(match call {
                Call::Declare(parameter, shards) => pack(&server.declare(parameter, shards).await?),
                Call::Ask(request) => pack(&server.ask(request).await?),
                Call::Query(query) => pack(&server.query(query).await?),
                Call::Exchange(map) => pack(&server.exchange(map).await?),
                Call::Close(closing, shards) => pack(&server.close(closing, shards).await?),
                Call::Report(master, seen) => pack(&server.report(master, seen).await?),
            })
        };
        answer(results, self.load.admit(carry_out).await, |to, packed| {
            data(to, packed.inspect(|bytes| self.load.queued(bytes.len()))?)
        })
    }

    async fn initialize(
        self: Rc<Self>,
        params: server::InitializeParams,
        results: server::InitializeResults,
    ) -> capnp::Result<()> {
        let parcel = read_parcel(params.get()?.get_parcel()?)?;
        drop(params);
        answer(results, self.load.admit(self.service.initialize(parcel)).await, nothing)
    }

    async fn pull(
        self: Rc<Self>,
        params: server::PullParams,
        mut results: server::PullResults,
    ) -> capnp::Result<()> {
        let parcel = read_parcel(params.get()?.get_parcel()?)?;
        let (to, mut length) = (results.get(), 0);
        let room = |bytes| {
            length = bytes;
            to.init_done().init_value(bytes as u32)
        };
        let outcome = self.load.admit(self.service.pull(parcel, room)).await;
        // Counted only here, since a cancelled pull sends nothing and would stay counted for ever.
        self.load.queued(length);
        answer(results, outcome, nothing)
    }

    async fn push(
        self: Rc<Self>,
        params: server::PushParams,
        results: server::PushResults,
    ) -> capnp::Result<()> {
        let parcel = read_parcel(params.get()?.get_parcel()?)?;
        let stamp = read_stamp(params.get()?.get_stamp()?)?;
        drop(params);
        answer(results, self.load.admit(self.service.push(parcel, stamp)).await, number)
    }

    async fn reserve(
        self: Rc<Self>,
        params: server::ReserveParams,
        results: server::ReserveResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self
            .service
            .reserve(read_parcel(params.get_parcel()?)?, read_stamp(params.get_stamp()?)?);
        answer(results, self.load.admit(call).await, number)
    }

    async fn append(
        self: Rc<Self>,
        params: server::AppendParams,
        results: server::AppendResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let mut appends: Vec<Append> = unpack(params.get_appends()?)?;
        for (append, bytes) in appends.iter_mut().zip(params.get_bytes()?) {
            append.bytes = bytes?.to_vec();
        }
        let call = self.service.append([params.get_from(), params.get_to()].map(ServerId), appends);
        answer(results, self.load.admit(call).await, packed)
    }

    async fn order(
        self: Rc<Self>,
        params: server::OrderParams,
        results: server::OrderResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.order(Epoch(params.get_master()), read_json(params.get_json()?)?);
        answer(results, self.load.admit(call).await.map(|json| json.to_string()), text)
    }

    async fn hold(
        self: Rc<Self>,
        params: server::HoldParams,
        results: server::HoldResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.hold(Epoch(params.get_master()), params.get_step());
        answer(results, self.load.admit(call).await, |to, (step, hold)| {
            let mut held = to.init_done();
            held.set_step(step);
            held.set_hold(capnp_rpc::new_client(self.beside(hold)));
            Ok(())
        })
    }

    async fn freeze(
        self: Rc<Self>,
        params: server::FreezeParams,
        results: server::FreezeResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.freeze(
            Epoch(params.get_master()),
            params.get_step(),
            unpack(params.get_shards()?)?,
            unpack(params.get_increments()?)?,
        );
        answer(results, self.load.admit(call).await, |to, frozen| {
            to.init_done().set_frozen(capnp_rpc::new_client(self.beside(frozen)));
            Ok(())
        })
    }
}

impl<S: HoldService> hold::Server for Served<S> {
    async fn reach(
        self: Rc<Self>,
        params: hold::ReachParams,
        results: hold::ReachResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.reach(unpack(params.get_lease()?)?);
        answer(results, self.load.admit(call).await, packed)
    }
}

impl<S: FrozenService> frozen::Server for Served<S> {
    async fn save(
        self: Rc<Self>,
        params: frozen::SaveParams,
        results: frozen::SaveResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.save(read_path(params.get_folder()?));
        answer(results, self.load.admit(call).await, data)
    }
}
