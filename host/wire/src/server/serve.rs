//! Decodes calls for a [`ServerService`], and encodes its answers.

use std::rc::Rc;

use capnp::capability::Client;
use sateen_model::{Append, Epoch, Refusal};
use sateen_protocol::{Call, Frame, Malformed};

use super::AppendsHead;
use crate::codec::{malformed, pack, read_json, read_path, unpack};
use crate::outcome::{answer, data, packed, text};
use crate::sateen_capnp::{frozen, hold, outcome, server};
use crate::transport::{Load, Served};
use crate::{FrozenService, Handed, HoldService, Listener, ServerService, ServingThread};

/// Serves until the future is dropped. Connections for bulk go to `threads`.
pub async fn serve_server(
    listener: Listener,
    threads: Vec<ServingThread>,
    service: Rc<impl ServerService>,
) {
    listener.serve_beside(threads, bootstrap(service)).await;
}

/// Serves the connections of one of those threads.
pub async fn serve_handed(handed: Handed, service: Rc<impl ServerService>) {
    handed.serve(bootstrap(service)).await;
}

fn bootstrap<S: ServerService>(service: Rc<S>) -> impl Fn(Rc<Load>) -> Client + Clone {
    move |load| {
        capnp_rpc::new_client::<server::Client, _>(Served { service: service.clone(), load }).client
    }
}

impl<S> Served<S> {
    async fn for_members<T>(
        &self,
        call: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        self.load.right.check_member("act as a master or a server")?;
        self.load.admit(call).await
    }
}

impl<S: ServerService> server::Server for Served<S> {
    async fn ask(
        self: Rc<Self>,
        params: server::AskParams,
        results: server::AskResults,
    ) -> capnp::Result<()> {
        let call: Call<'_> = unpack(params.get()?.get_call()?)?;
        let answered = match call.is_for_members() {
            true => self.for_members(self.service.answer(call)).await,
            false => self.load.admit(self.service.answer(call)).await,
        };
        answer(results, answered.inspect(|bytes| self.load.queued(bytes.len())), data)
    }

    async fn send(
        self: Rc<Self>,
        params: server::SendParams,
        mut results: server::SendResults,
    ) -> capnp::Result<()> {
        let mut widened = Vec::new();
        let frame = params.get().and_then(|params| params.get_frame()).and_then(|frame| {
            Frame::decode(frame.get_head()?, frame.get_bulk()?, &mut widened).map_err(malformed)
        });
        let frame = frame.map_err(|error| self.load.end(error))?;
        let (to, mut length) = (results.get().init_done(), 0);
        let room = |bytes| {
            length = bytes;
            to.init_bulk(bytes as u32)
        };
        let outcome = self.load.admit(self.service.take(&frame, room)).await;
        // Counted only here, since a cancelled pull sends nothing and would stay counted for ever.
        self.load.queued(length);
        answer(results, outcome, |to, mut answered| {
            if self.load.is_crowded() {
                answered.threads = 1;
            }
            if let outcome::Done(done) = to.which()? {
                done?.set_head(&pack(&answered)?);
            }
            Ok(())
        })
    }

    async fn append(
        self: Rc<Self>,
        params: server::AppendParams,
        results: server::AppendResults,
    ) -> capnp::Result<()> {
        let frame = params.get()?.get_frame()?;
        let ((route, heads), mut bulk): (AppendsHead<Append>, _) =
            (unpack(frame.get_head()?)?, frame.get_bulk()?);
        let appends = heads.iter().map(|(head, len)| Some(head.with(bulk.split_off(..*len)?)));
        let short = || self.load.end(malformed(Malformed("an append lacks some bytes".into())));
        let appends = appends.collect::<Option<Vec<_>>>().ok_or_else(short)?;
        answer(results, self.for_members(self.service.append(route, &appends)).await, packed)
    }

    async fn find_master(
        self: Rc<Self>,
        _: server::FindMasterParams,
        results: server::FindMasterResults,
    ) -> capnp::Result<()> {
        answer(results, self.service.find_master(), text)
    }

    async fn order(
        self: Rc<Self>,
        params: server::OrderParams,
        results: server::OrderResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.order(Epoch(params.get_master()), read_json(params.get_json()?)?);
        answer(results, self.for_members(call).await.map(|json| json.to_string()), text)
    }

    async fn hold(
        self: Rc<Self>,
        params: server::HoldParams,
        results: server::HoldResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.hold(Epoch(params.get_master()), params.get_step());
        answer(results, self.for_members(call).await, |to, (step, hold)| {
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
        answer(results, self.for_members(call).await, |to, frozen| {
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
