//! No congestion control: a fixed window, to compare the others with.

use std::sync::Arc;

use super::{Algorithm, LinkInfo, Sender};
use crate::plugin::{Error, Parameters};

#[derive(Debug)]
struct Fixed {
    window: Option<f64>,
}

#[derive(Debug)]
struct Window(u32);

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    Ok(Arc::new(Fixed { window: parameters.optional_number("window", 1.0..=65536.0)? }))
}

impl Algorithm for Fixed {
    fn name(&self) -> &'static str {
        "none"
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        Box::new(Window(self.window.unwrap_or(1.5 * link.bdp()) as u32))
    }
}

impl Sender for Window {
    fn window(&self) -> u32 {
        self.0
    }
}
