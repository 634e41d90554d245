//! Decodes calls for a [`ServerService`], and encodes its answers.

use std::rc::Rc;

use sateen_model::{Epoch, ParameterId};

use crate::codec::{
    read_json, read_map, read_parameter, read_parcel, read_path, read_progress, read_stamp,
    read_trainer, write_progress,
};
use crate::outcome::{answer, data, nothing, number, text};
use crate::sateen_capnp::{hold, server};
use crate::transport::Served;
use crate::{HoldService, Listener, ServerService};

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
    async fn declare(
        self: Rc<Self>,
        params: server::DeclareParams,
        results: server::DeclareResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let parameter = read_parameter(params.get_parameter()?)?;
        let by =
            params.has_trainer().then(|| params.get_trainer().map(read_trainer)).transpose()?;
        answer(results, self.load.admit(self.service.declare(parameter, by)).await, |to, flag| {
            to.init_done().set_value(flag);
            Ok(())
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
        results: server::PullResults,
    ) -> capnp::Result<()> {
        let parcel = read_parcel(params.get()?.get_parcel()?)?;
        answer(results, self.load.admit(self.service.pull(parcel)).await, |to, parts| {
            let mut list = to.init_done().init_parts(parts.len() as u32);
            for (values, place) in parts.iter().zip(0..) {
                self.load.queued(size_of_val(values.as_slice()));
                list.set(place, bytemuck::cast_slice(values));
            }
            Ok(())
        })
    }

    async fn push(
        self: Rc<Self>,
        params: server::PushParams,
        results: server::PushResults,
    ) -> capnp::Result<()> {
        let parcel = read_parcel(params.get()?.get_parcel()?)?;
        let stamp = read_stamp(params.get()?.get_stamp()?)?;
        drop(params);
        answer(results, self.load.admit(self.service.push(parcel, stamp)).await, nothing)
    }

    async fn end(
        self: Rc<Self>,
        params: server::EndParams,
        results: server::EndResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let trainer = read_trainer(params.get_trainer()?);
        let progress = read_progress(params.get_progress()?)?;
        let call = self.service.end(Epoch(params.get_epoch()), trainer, progress);
        answer(results, self.load.admit(call).await, nothing)
    }

    async fn leave(
        self: Rc<Self>,
        params: server::LeaveParams,
        results: server::LeaveResults,
    ) -> capnp::Result<()> {
        let trainer = read_trainer(params.get()?.get_trainer()?);
        answer(results, self.load.admit(self.service.leave(trainer)).await, nothing)
    }

    async fn rows(
        self: Rc<Self>,
        params: server::RowsParams,
        results: server::RowsResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call =
            self.service.rows(Epoch(params.get_epoch()), ParameterId(params.get_parameter()));
        answer(results, self.load.admit(call).await, number)
    }

    async fn await_step(
        self: Rc<Self>,
        params: server::AwaitStepParams,
        results: server::AwaitStepResults,
    ) -> capnp::Result<()> {
        let call = self.service.await_step(params.get()?.get_step());
        answer(results, self.load.admit(call).await, number)
    }

    async fn assign(
        self: Rc<Self>,
        params: server::AssignParams,
        results: server::AssignResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.assign(Epoch(params.get_master()), read_map(params.get_map()?)?);
        answer(results, self.load.admit(call).await, nothing)
    }

    async fn fence(
        self: Rc<Self>,
        params: server::FenceParams,
        results: server::FenceResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let trainer = read_trainer(params.get_trainer()?);
        let call = self.service.fence(Epoch(params.get_master()), trainer);
        answer(results, self.load.admit(call).await, |to, (progress, left)| {
            let mut fenced = to.init_done();
            fenced.set_left(left);
            write_progress(fenced.init_progress(), &progress)
        })
    }

    async fn settle(
        self: Rc<Self>,
        params: server::SettleParams,
        results: server::SettleResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let trainer = read_trainer(params.get_trainer()?);
        let progress = read_progress(params.get_progress()?)?;
        let call =
            self.service.settle(Epoch(params.get_master()), trainer, progress, params.get_leaves());
        answer(results, self.load.admit(call).await, nothing)
    }

    async fn watch(
        self: Rc<Self>,
        params: server::WatchParams,
        results: server::WatchResults,
    ) -> capnp::Result<()> {
        let call = self.service.watch(Epoch(params.get()?.get_master()));
        answer(results, self.load.admit(call).await, text)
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
        let held = self.service.hold(Epoch(params.get()?.get_master()));
        answer(results, held, |to, (position, service)| {
            let mut held = to.init_done();
            held.set_step(position.step);
            held.set_ended(position.trainers.as_slice())?;
            held.set_hold(capnp_rpc::new_client(Served {
                service: Rc::new(service),
                load: self.load.clone(),
            }));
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
        answer(
            results,
            self.load.admit(self.service.reach(params.get()?.get_step())).await,
            nothing,
        )
    }

    async fn save(
        self: Rc<Self>,
        params: hold::SaveParams,
        results: hold::SaveResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let call = self.service.save(read_path(params.get_folder()?), params.get_step());
        answer(results, self.load.admit(call).await, data)
    }
}
