use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use harness::{Redis, eventually};

use crate::example::saas::{Account, Accounts, FREE, PRO, Plan, app, catch_up, users};
use crate::{client, serve, store};

const DAY: Duration = Duration::from_secs(86_400);

/// Two instances, which take requests in turn.
struct Saas {
    redis: Redis,
    accounts: Accounts,
    instances: [SocketAddr; 2],
    client: reqwest::Client,
}

impl Saas {
    async fn start() -> Self {
        let (redis, accounts) = (Redis::start(), Accounts::default());
        let instance =
            async || serve(app(&store(redis.url()).await, accounts.clone()).unwrap()).await;
        let instances = [instance().await, instance().await];
        Self { redis, accounts, instances, client: client() }
    }

    async fn sign_up(&self, user: u64, organisation: u64, plan: Plan) -> Account {
        let (billed_on, renews_on) = (SystemTime::now() - 20 * DAY, SystemTime::now() + 10 * DAY);
        let account = Account { user, organisation, plan, billed_on, renews_on };
        self.save(&account).await;
        account
    }

    async fn save(&self, account: &Account) {
        self.accounts.write().await.insert(account.user.to_string(), account.clone());
    }

    async fn call(&mut self, user: u64) -> reqwest::Response {
        self.instances.swap(0, 1);
        let request = self.client.get(format!("http://{}/usage", self.instances[0]));
        request.header("x-api-key", user).send().await.unwrap()
    }

    async fn text(&mut self, user: u64) -> String {
        self.call(user).await.text().await.unwrap()
    }

    async fn admitted(&mut self, user: u64, calls: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..calls {
            admitted += usize::from(self.call(user).await.status() == 200);
        }
        admitted
    }
}

#[tokio::test]
async fn each_plan_has_its_quota_and_the_organisations_applies_to_all() {
    let mut saas = Saas::start().await;
    saas.sign_up(1, 7, FREE).await;
    saas.sign_up(2, 7, PRO).await;
    saas.sign_up(3, 7, Plan::Unlimited).await;
    saas.sign_up(4, 8, Plan::Unlimited).await;

    assert_eq!(saas.call(99).await.status(), 401);
    assert_eq!(saas.admitted(1, 15).await, 10);
    assert_eq!(saas.admitted(2, 105).await, 100);
    assert_eq!(saas.admitted(3, 95).await, 90, "the rest of the organisation's 200");
    assert!(saas.text(3).await.contains(r#"["organisation"]"#));
    assert_eq!(saas.text(4).await, "not counted\n");
    assert_eq!(saas.admitted(4, 150).await, 150);
}

#[tokio::test]
async fn a_request_that_the_organisation_refuses_costs_its_user_nothing() {
    let mut saas = Saas::start().await;
    saas.sign_up(1, 7, Plan::Unlimited).await;
    saas.sign_up(2, 7, FREE).await;
    assert_eq!(saas.admitted(1, 200).await, 200);
    assert_eq!(saas.admitted(2, 4).await, 0);

    let users = users(&store(saas.redis.url()).await).unwrap();
    let refunded = async || users.peek(2).await.unwrap().remaining() == Some(10);
    eventually("the user has been refunded", refunded).await;
}

#[tokio::test]
async fn an_upgrade_applies_at_the_next_request_and_the_handler_sees_what_remains() {
    let mut saas = Saas::start().await;
    let account = saas.sign_up(1, 7, FREE).await;
    assert_eq!(saas.text(1).await, "9 left this hour, 999 this month\n");
    assert_eq!(saas.admitted(1, 15).await, 9);

    saas.save(&Account { plan: PRO, ..account }).await;
    assert_eq!(saas.text(1).await, "89 left this hour, 49989 this month\n");
    assert_eq!(saas.text(1).await, "88 left this hour, 49988 this month\n");
}

#[tokio::test]
async fn the_month_follows_the_ledger_and_ends_on_the_billing_date() {
    let mut saas = Saas::start().await;
    let account = saas.sign_up(1, 7, FREE).await;
    let users = users(&store(saas.redis.url()).await).unwrap();

    catch_up(&users, &account, 998).await.unwrap();
    catch_up(&users, &account, 5).await.unwrap();
    assert_eq!(saas.text(1).await, "9 left this hour, 1 this month\n");
    assert_eq!(saas.admitted(1, 3).await, 1);
    let refused = saas.call(1).await;
    let wait: u64 = refused.headers()["retry-after"].to_str().unwrap().parse().unwrap();
    assert!((10 * 86_400 - 600..=10 * 86_400).contains(&wait), "{wait}");

    let billed_on = SystemTime::now();
    saas.save(&Account { billed_on, renews_on: billed_on + 31 * DAY, ..account }).await;
    assert_eq!(saas.text(1).await, "7 left this hour, 999 this month\n");
}
