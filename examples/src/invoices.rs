//! The `shop.Invoices` service. It knows nothing of limits: layers add those.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};

use crate::proto::{ExportRequest, GetRequest, Invoice, invoices_server::Invoices};

/// Serves invoices as slowly as each request says.
#[derive(Debug, Clone, Copy)]
pub struct SlowInvoices;

#[tonic::async_trait]
impl Invoices for SlowInvoices {
    type ExportStream = BoxStream<'static, Result<Invoice, Status>>;

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<Invoice>, Status> {
        let GetRequest { id, delay_ms } = request.into_inner();
        Ok(Response::new(load(id, delay_ms).await))
    }

    async fn export(
        &self,
        request: Request<ExportRequest>,
    ) -> Result<Response<Self::ExportStream>, Status> {
        let invoices = stream::iter([(1, 0), (2, request.into_inner().delay_ms)]);
        Ok(Response::new(invoices.then(|(id, delay_ms)| load(id, delay_ms)).map(Ok).boxed()))
    }
}

async fn load(id: u64, delay_ms: u32) -> Invoice {
    if delay_ms > 0 {
        tokio::time::sleep(Duration::from_millis(delay_ms.into())).await;
    }
    Invoice { id, cents: 4200 }
}
