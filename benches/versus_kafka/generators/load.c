/* The loads of `abreast bench`, on librdkafka. At a fixed rate, latency counts from when a record was due. */

#include <inttypes.h>
#include <librdkafka/rdkafka.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SECOND INT64_C(1000000000)
/* Every generator sleeps in steps of this at least. */
#define TICK INT64_C(1000000)
#define RANDOM_POOL (4 << 20)
#define KEY_LEN 8
#define POLL_MS 100

/* Counts records and their latencies, on one thread. */
struct meter {
    int64_t last, records, bytes;
    int64_t *latencies;
    size_t timed, room;
};

struct producer {
    rd_kafka_t *client;
    rd_kafka_topic_t *topic;
    pthread_t sender, listener;
    int64_t index, sent;
    atomic_bool done;
    struct meter meter;
};

struct consumer {
    int64_t clock;
    rd_kafka_t *client;
    rd_kafka_queue_t *queue;
    int64_t *ends, received;
    int unfinished;
    struct meter meter;
};

static char **words;
static char *pool;
static bool end_to_end;
static int timeout_ms;
static int64_t size, producers, rate, start, measured_from;

static _Noreturn void fail(const char *what, const char *why) {
    fprintf(stderr, "error: %s: %s\n", what, why);
    _Exit(1);
}

static void check(const char *what, rd_kafka_resp_err_t error) {
    if (error) fail(what, rd_kafka_err2str(error));
}

static void *made(void *thing) {
    if (!thing) fail("cannot go on", "out of memory");
    return thing;
}

static char **find(const char *name) {
    for (char **word = words; *word; word++)
        if (!strcmp(*word, name)) return word;
    return NULL;
}

static const char *text(const char *name) {
    if (!find(name) || !find(name)[1]) fail(name, "this option is needed, with a value");
    return find(name)[1];
}

static int64_t number(const char *name, int64_t otherwise) { return find(name) ? atoll(text(name)) : otherwise; }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static void rest(int64_t nanos) {
    nanos = nanos < TICK ? TICK : nanos;
    nanosleep(&(struct timespec){nanos / SECOND, nanos % SECOND}, NULL);
}

static void begin(void) {
    start = now();
    measured_from = start + number("--warmup", 0) * SECOND;
}

static void add_latency(struct meter *meter, int64_t latency) {
    if (meter->timed == meter->room) {
        meter->room = 2 * meter->room + 4096;
        meter->latencies = made(realloc(meter->latencies, meter->room * sizeof latency));
    }
    meter->latencies[meter->timed++] = latency;
}

static void count(struct meter *meter, int64_t at, size_t bytes, int64_t due) {
    if (at < measured_from) return;
    meter->last = at;
    meter->records++;
    meter->bytes += (int64_t)bytes;
    if (rate) add_latency(meter, at - due);
}

static int ascending(const void *left, const void *right) {
    return (*(const int64_t *)left > *(const int64_t *)right) - (*(const int64_t *)left < *(const int64_t *)right);
}

static double millis(const struct meter *meter, size_t percentile) {
    return (double)meter->latencies[(meter->timed * percentile + 99) / 100 - 1] / 1e6;
}

static void report(struct meter *meter, int64_t sent) {
    printf("{\"sent\": %" PRId64 ", \"records\": %" PRId64 ", \"bytes\": %" PRId64 ", \"seconds\": %f", sent,
           meter->records, meter->bytes, (double)(meter->last - measured_from) / 1e9);
    if (meter->timed) {
        qsort(meter->latencies, meter->timed, sizeof *meter->latencies, ascending);
        printf(", \"latency_ms\": {\"p50\": %f, \"p99\": %f, \"max\": %f}", millis(meter, 50), millis(meter, 99),
               millis(meter, 100));
    }
    puts("}");
}

static void set(rd_kafka_conf_t *settings, const char *name, const char *value) {
    char why[512];
    if (rd_kafka_conf_set(settings, name, value, why, sizeof why) != RD_KAFKA_CONF_OK) fail(name, why);
}

static rd_kafka_t *open_client(rd_kafka_type_t type, rd_kafka_conf_t *settings) {
    set(settings, "bootstrap.servers", text("--bootstrap-server"));
    if (!find("--defaults")) set(settings, "socket.nagle.disable", "true");
    set(settings, "log_level", "3");
    if (find("--ca-file")) {
        set(settings, "security.protocol", "ssl");
        set(settings, "ssl.ca.location", text("--ca-file"));
        set(settings, "ssl.endpoint.identification.algorithm", "none");
    }
    char why[512];
    rd_kafka_t *client = rd_kafka_new(type, settings, why, sizeof why);
    if (!client) fail("cannot make a client", why);
    return client;
}

static int look_up_partitions(rd_kafka_t *client, rd_kafka_topic_t *topic) {
    const struct rd_kafka_metadata *metadata;
    check("cannot look the topic up", rd_kafka_metadata(client, 0, topic, &metadata, timeout_ms));
    check("cannot look the topic up", metadata->topics[0].err);
    int partitions = metadata->topics[0].partition_cnt;
    rd_kafka_metadata_destroy(metadata);
    return partitions;
}

static void tune_producer(rd_kafka_conf_t *settings) {
    char kilobytes[32];
    snprintf(kilobytes, sizeof kilobytes, "%" PRId64, number("--memory-bytes", 64 << 20) >> 10);
    set(settings, "acks", text("--acks"));
    set(settings, "enable.idempotence", strcmp(text("--acks"), "all") ? "false" : "true");
    set(settings, "batch.size", text("--batch-bytes"));
    set(settings, "batch.num.messages", "100000");
    set(settings, "linger.ms", text("--linger-ms"));
    set(settings, "queue.buffering.max.kbytes", kilobytes);
    set(settings, "queue.buffering.max.messages", "10000000");
}

static void open_producer(struct producer *producer) {
    rd_kafka_conf_t *settings = rd_kafka_conf_new();
    if (!find("--defaults")) tune_producer(settings);
    rd_kafka_conf_set_events(settings, RD_KAFKA_EVENT_DR);
    producer->client = open_client(RD_KAFKA_PRODUCER, settings);
    producer->topic = made(rd_kafka_topic_new(producer->client, text("--topic"), NULL));
    look_up_partitions(producer->client, producer->topic);
}

/* Sends every nth record. Values are lent from the pool, unless each has to begin with its due time. */
static void *send_share(void *argument) {
    struct producer *producer = argument;
    const int64_t records = number("--records", INT64_MAX);
    const int64_t end = find("--records") ? INT64_MAX : measured_from + number("--duration", 10) * SECOND;
    const bool keyed = find("--keyed");
    for (int64_t record = producer->index; record < records; record += producers, producer->sent++) {
        int64_t at = now(), due = rate ? start + (int64_t)((double)record * 1e9 / (double)rate) : at;
        if (due >= end) break;
        if (due > at) rest(due - at);
        char *value = pool + record * size % RANDOM_POOL, *key = keyed ? pool + record * KEY_LEN % RANDOM_POOL : NULL;
        if (end_to_end) memcpy(value, &due, sizeof due);
        while (rd_kafka_produce(producer->topic, RD_KAFKA_PARTITION_UA, end_to_end ? RD_KAFKA_MSG_F_COPY : 0, value,
                                (size_t)size, key, keyed ? KEY_LEN : 0, (void *)(intptr_t)due)) {
            if (rd_kafka_last_error() != RD_KAFKA_RESP_ERR__QUEUE_FULL) check("cannot send", rd_kafka_last_error());
            rest(TICK);
        }
    }
    check("cannot flush", rd_kafka_flush(producer->client, timeout_ms));
    producer->done = true;
    return NULL;
}

static void *hear_acks(void *argument) {
    struct producer *producer = argument;
    rd_kafka_queue_t *queue = rd_kafka_queue_get_main(producer->client);
    while (!producer->done) {
        rd_kafka_event_t *event = rd_kafka_queue_poll(queue, POLL_MS);
        if (rd_kafka_event_type(event) == RD_KAFKA_EVENT_DR) {
            int64_t at = now();
            for (const rd_kafka_message_t *message; (message = rd_kafka_event_message_next(event));) {
                check("a record was not delivered", message->err);
                if (!end_to_end) count(&producer->meter, at, message->len, (intptr_t)message->_private);
            }
        }
        rd_kafka_event_destroy(event);
    }
    return NULL;
}

static struct producer *start_producers(void) {
    struct producer *all = made(calloc((size_t)producers, sizeof *all));
    for (int64_t index = 0; index < producers; index++) {
        all[index].index = index;
        open_producer(&all[index]);
    }
    begin();
    for (struct producer *one = all; one < all + producers; one++)
        if (pthread_create(&one->listener, NULL, hear_acks, one) || pthread_create(&one->sender, NULL, send_share, one))
            fail("cannot go on", "out of threads");
    return all;
}

static void produce(void) {
    struct producer *all = start_producers();
    struct meter total = {0};
    int64_t sent = 0;
    for (struct producer *one = all; one < all + producers; one++) {
        pthread_join(one->sender, NULL);
        pthread_join(one->listener, NULL);
        sent += one->sent;
        total.last = one->meter.last > total.last ? one->meter.last : total.last;
        total.records += one->meter.records;
        total.bytes += one->meter.bytes;
        for (size_t at = 0; at < one->meter.timed; at++) add_latency(&total, one->meter.latencies[at]);
    }
    report(&total, sent);
}

/* Begins at the end of each partition for e2e, and otherwise at its start. */
static struct consumer start_consumer(void) {
    rd_kafka_conf_t *settings = rd_kafka_conf_new();
    set(settings, "check.crcs", "true");
    set(settings, "max.partition.fetch.bytes", "4194304");
    set(settings, "queued.min.messages", "10000000");
    set(settings, "queued.max.messages.kbytes", "262144");
    /* How long it stops fetching when its queue is full, which by default is a second. The setting came in 2.2. */
    if (rd_kafka_version() >= 0x02020000) set(settings, "fetch.queue.backoff.ms", "5");
    struct consumer consumer = {.client = open_client(RD_KAFKA_CONSUMER, settings)};
    rd_kafka_topic_t *topic = made(rd_kafka_topic_new(consumer.client, text("--topic"), NULL));
    const int partitions = look_up_partitions(consumer.client, topic);
    int64_t *starts = made(calloc((size_t)partitions, sizeof *starts));
    consumer.ends = made(calloc((size_t)partitions, sizeof *consumer.ends));
    consumer.queue = rd_kafka_queue_new(consumer.client);
    for (int at = 0; at < partitions; at++) {
        check("cannot find the offsets", rd_kafka_query_watermark_offsets(consumer.client, text("--topic"), at,
                                                                          &starts[at], &consumer.ends[at], timeout_ms));
        consumer.unfinished += starts[at] < consumer.ends[at];
    }
    begin();
    for (int at = 0; at < partitions; at++)
        if (rd_kafka_consume_start_queue(topic, at, end_to_end ? consumer.ends[at] : starts[at], consumer.queue))
            check("cannot consume", rd_kafka_last_error());
    free(starts);
    return consumer;
}

static void receive(rd_kafka_message_t *message, void *argument) {
    struct consumer *consumer = argument;
    int64_t due = 0;
    check("cannot consume", message->err);
    if (end_to_end) memcpy(&due, message->payload, sizeof due);
    /* Over a backlog, the clock is read only now and then, and at each partition's end. */
    bool is_last = message->offset + 1 == consumer->ends[message->partition];
    if (end_to_end || is_last || consumer->received % 1024 == 0) consumer->clock = now();
    count(&consumer->meter, consumer->clock, message->len, due);
    consumer->received++;
    consumer->unfinished -= is_last;
}

static void consume(void) {
    struct consumer consumer = start_consumer();
    struct producer *producer = end_to_end ? start_producers() : NULL;
    int64_t heard = now();
    while (producer ? !producer->done || consumer.received < producer->sent : consumer.unfinished > 0) {
        if (rd_kafka_consume_callback_queue(consumer.queue, POLL_MS, receive, &consumer) > 0) heard = now();
        if (now() - heard > timeout_ms * TICK) fail("cannot consume", "some records never came");
    }
    if (producer && consumer.received != producer->sent) fail("cannot consume", "more records came than were sent");
    report(&consumer.meter, producer ? producer->sent : 0);
}

int main(int count_of_words, char **all_words) {
    const char *mode = count_of_words > 1 ? all_words[1] : "";
    words = all_words;
    end_to_end = !strcmp(mode, "e2e");
    timeout_ms = (int)number("--timeout-ms", 120000);
    size = number("--record-size", 1024);
    producers = number("--producers", 1);
    rate = number("--rate", 0);
    if (size < KEY_LEN || producers < 1 || (end_to_end && producers > 1))
        fail(mode, "a record has 8 bytes or more, and e2e has one producer");
    pool = made(malloc((size_t)(RANDOM_POOL + size)));
    for (int64_t at = 0; at < RANDOM_POOL + size; at++) pool[at] = (char)(random() >> 8);

    if (!strcmp(mode, "version"))
        printf("{\"version\": \"%s\"}\n", rd_kafka_version_str());
    else if (!strcmp(mode, "produce"))
        produce();
    else if (!strcmp(mode, "consume") || end_to_end)
        consume();
    else
        fail(mode, "the modes are produce, consume, e2e and version");
    /* The clients' threads still run, so the libraries' exit handlers must not. */
    _Exit(fflush(stdout) != 0);
}
