//! Turns the graph of an optimizer in Python into a component: `plugins/traced` with a kernel.

mod graph;
mod instructions;
mod kernel;
mod module;

use wit_component::ComponentEncoder;

use graph::Graph;

const RUNTIME: &[u8] = include_bytes!("../../../../plugins/built/traced.wasm");

/// `json` is what `sateen._plugins._optimizer` writes. The same graph gives the same bytes.
pub fn compile(json: &[u8]) -> Result<Vec<u8>, String> {
    let kernel = module::of(&Graph::read(json)?)?;
    let encoder = ComponentEncoder::default().validate(true).module(RUNTIME);
    let component = encoder.and_then(|it| it.adapter("kernel", &kernel)?.encode());
    component.map_err(|error| format!("it makes no component: {error:#}"))
}
