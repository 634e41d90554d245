//! Assembles the core module that `plugins/traced` imports as `kernel`.

use wasm_encoder::ValType::{F64, I32, V128};
use wasm_encoder::{
    CodeSection, EntityType, ExportKind, ExportSection, Function, FunctionSection, ImportSection,
    MemoryType, Module, TypeSection,
};

use super::graph::Graph;
use super::instructions::LIBRARY;
use super::kernel::{self, at};

pub(super) fn of(graph: &Graph) -> Result<Vec<u8>, String> {
    let description = postcard::to_stdvec(&(&graph.parameters, &graph.slots));
    let mut description = description.map_err(|error| error.to_string())?;
    description.resize(description.len().next_multiple_of(8), 0);
    let (words, _) = description.as_chunks();

    let (mut types, mut imports) = (TypeSection::new(), ImportSection::new());
    let memory = MemoryType {
        minimum: 0,
        maximum: None,
        memory64: false,
        shared: false,
        page_size_log2: None,
    };
    imports.import("env", "memory", memory);
    types.ty().function([F64; 2], [F64]);
    for (_, name) in LIBRARY {
        imports.import("__main_module__", name, EntityType::Function(0));
    }

    let (mut functions, mut exports, mut code) =
        (FunctionSection::new(), ExportSection::new(), CodeSection::new());
    let of_lanes =
        (0..LIBRARY.len() as u32).map(|it| (None, vec![V128; 2], Some(V128), on_lanes(it)));
    let exported = [
        (Some("description_words"), vec![], Some(I32), count(words)),
        (Some("describe"), vec![I32], None, describe(words)),
        (Some("run"), vec![I32; 4], None, kernel::of(graph)),
    ];
    for (name, parameters, result, mut body) in of_lanes.chain(exported) {
        if let Some(name) = name {
            exports.export(name, ExportKind::Func, LIBRARY.len() as u32 + functions.len());
        }
        functions.function(types.len());
        types.ty().function(parameters, result);
        body.instructions().end();
        code.function(&body);
    }
    let mut module = Module::new();
    module.section(&types).section(&imports).section(&functions).section(&exports).section(&code);
    Ok(module.finish())
}

/// Calls one of the library's functions on each lane of two vectors.
fn on_lanes(function: u32) -> Function {
    let mut body = Function::new([]);
    let mut code = body.instructions();
    code.local_get(0);
    for lane in 0..4 {
        for vector in 0..2 {
            code.local_get(vector).f32x4_extract_lane(lane).f64_promote_f32();
        }
        code.call(function).f32_demote_f64().f32x4_replace_lane(lane);
    }
    body
}

fn count(words: &[[u8; 8]]) -> Function {
    let mut body = Function::new([]);
    body.instructions().i32_const(words.len() as i32);
    body
}

/// The kernel has no memory of its own, so its description is in its code.
fn describe(words: &[[u8; 8]]) -> Function {
    let mut body = Function::new([]);
    for (place, word) in words.iter().enumerate() {
        body.instructions()
            .local_get(0)
            .i64_const(i64::from_le_bytes(*word))
            .i64_store(at(8 * place));
    }
    body
}
