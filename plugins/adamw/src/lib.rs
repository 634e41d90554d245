//! AdamW, as `torch.optim.AdamW`, for tables too.

#[path = "../../adam/src/rule.rs"]
mod rule;

sateen_sdk::export_optimizer!(rule::Adam<true>);
