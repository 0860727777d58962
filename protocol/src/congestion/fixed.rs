//! No congestion control: a fixed window, to compare the others with.

use std::sync::Arc;

use super::{Algorithm, LinkInfo, Sender};
use crate::plugin::{Error, Parameters};

#[derive(Clone, Copy, Debug)]
struct Fixed {
    window: u32,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    let window = parameters.number("window", 256.0, 1.0..=65536.0)? as u32;
    Ok(Arc::new(Fixed { window }))
}

impl Algorithm for Fixed {
    fn name(&self) -> &'static str {
        "none"
    }

    fn sender(&self, _: &LinkInfo) -> Box<dyn Sender> {
        Box::new(*self)
    }
}

impl Sender for Fixed {
    fn window(&self) -> u32 {
        self.window
    }
}
