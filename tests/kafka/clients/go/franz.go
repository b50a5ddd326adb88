package main

import (
	"context"
	"log"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

var franzCodecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func franzClient(job job, options ...kgo.Opt) *kgo.Client {
	logger := kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)
	options = append(options, kgo.SeedBrokers(job.brokers...), kgo.WithLogger(logger))
	for name, value := range job.options {
		switch name {
		case "compression":
			options = append(options, kgo.ProducerBatchCompression(franzCodecs[value]))
		case "group":
			options = append(options, kgo.ConsumerGroup(value))
		case "protocol":
			options = append(options, kgo.ServerSideBalancer())
		case "ca":
			options = append(options, kgo.DialTLSConfig(job.tls()))
		case "username":
			options = append(options, kgo.SASL(scram.Auth{User: value, Pass: job.options["password"]}.AsSha512Mechanism()))
		case "certificate", "password":
		case "idempotent", "cooperative":
			// Both are the default.
		default:
			log.Fatalf("no such option: %s", name)
		}
	}
	client, err := kgo.NewClient(options...)
	must(err)
	return client
}

func franzProduce(job job) {
	client := franzClient(job)
	defer client.Close()
	eachInputRecord(func(in record) {
		out := &kgo.Record{Topic: job.topic, Key: toBytes(in.Key), Value: toBytes(in.Value)}
		if in.Timestamp != 0 {
			out.Timestamp = time.UnixMilli(in.Timestamp)
		}
		for _, each := range in.Headers {
			out.Headers = append(out.Headers, kgo.RecordHeader{Key: each.Name, Value: toBytes(each.Value)})
		}
		client.Produce(context.Background(), out, func(_ *kgo.Record, err error) { must(err) })
	})
	must(client.Flush(context.Background()))
}

func franzConsume(job job) {
	client := franzClient(job,
		kgo.ConsumeTopics(job.topic),
		kgo.OnPartitionsAssigned(func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
			announce("assigned", partitions[job.topic])
		}),
		kgo.OnPartitionsRevoked(func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
			announce("revoked", partitions[job.topic])
		}),
	)
	defer client.Close()
	for ctx := untilEndOfInput(); ctx.Err() == nil; {
		fetches := client.PollFetches(ctx)
		fetches.EachError(func(_ string, _ int32, err error) { log.Print(err) })
		fetches.EachRecord(func(in *kgo.Record) {
			out := record{in.Partition, in.Offset, in.Timestamp.UnixMilli(), toText(in.Key), toText(in.Value), []header{}}
			for _, each := range in.Headers {
				out.Headers = append(out.Headers, header{each.Key, toText(each.Value)})
			}
			emit(out)
		})
	}
	must(client.CommitUncommittedOffsets(context.Background()))
}
